"""Runs user code in supervised processes, which `check`, `bench` and `fix` give their tasks to.

    the supervisor          the user's own process
      supervisor.py         makes the scratch folder, starts the server, and asks it for sessions
      handle.py             follows one session, and ends it when it is done, dead or stuck
      idle_sessions.py      refreshes the overlays of one that may wait for a file
      build_problems.py     says why a session never had a loader
      refusals.py           recognises a failure that came from a write that we refused
    the session server      a child of the supervisor
      server.py             starts a session for each plan
    a session               a child of the server
      session.py            builds the target and performs the plan's task
      command/              does the same from inside the user's own command
      ranks.py              starts the ranks of --ranks
      local_ranks.py        counts the ranks that a command has started
      workers.py            starts and stops workers, and sets each one up from inside
      failures.py           finds the cause of an error from a loader
    a reading process       a worker, or the session in the run without workers
      tap.py                passes each read through; `watch` uses it too
      boundary.py           tells the user's exceptions from ours
      generators.py         finds and pins random generators

The processes talk through files (process/journal.py), so nothing that user code does to pipes or
standard streams can corrupt the evidence.
"""
