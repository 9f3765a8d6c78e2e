"""Runs user code in supervised processes and records evidence. It judges nothing.

    supervisor   the caller's process; never imports torch or the user's code
      keeper     imports torch once, starts sessions, and cleans up if the supervisor dies
        session  builds the target and does one task
          worker a real DataLoader worker, observed from inside

They talk through files in one scratch folder (runtime/journal.py), so nothing that user code
does to pipes, descriptors or standard streams can corrupt the evidence.
"""
