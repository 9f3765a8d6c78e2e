"""`watch` follows a whole job from outside it, through status files that the job writes.

    the watcher            the `watch` command's process
      watch.py             runs the job to its end, and keeps the report up to date
      job.py               starts the job, and passes signals on to it
      watcher.py           reads the status files, and notices incidents
      followed.py          what is known of each loader and each reading process
      growth.py            whether memory or descriptors keep growing
      swallowed.py         adds up the errors that the dataset swallows
      interruption.py      whether a thread can be asked for its stack unnoticed
      incidents.py         words each incident as a finding
      findings.py          folds together the findings that have one cause
    both
      status.py            the status files
      notes.py             what is pickled in them
    the watched job        its main processes and their workers
      inside/entry.py      hooks each framework as it is imported, with inside/hooks.py
      inside/waiting.py    in a main process: epochs, and waits for batches
      inside/reading.py    in a process that reads samples: the tap
      inside/worker.py     in a worker: its start and its end
      inside/safety.py     keeps our failures out of the job

The other files of inside/ each measure one thing for waiting.py or reading.py.
"""
