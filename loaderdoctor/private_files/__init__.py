"""Gives each session a private view of the file system, so that a probe changes no user's file.

A session sees its own writes, and nobody else does. They are kept in the session's store, which is
thrown away. Nothing has to be put back afterwards, so a SIGKILL at any moment loses nothing.

    areas.py         which folders are shared, which are under an overlay, and where the store is
    view.py          where a path really leads
    originals.py     which files may be changed where they are, and which are too large to copy
    changes.py       writing and removing, without touching an original
    moves.py         renaming and linking, likewise
    os_functions.py  routes Python's own file operations through those
    os_reading.py    the ones of them that only look
    libraries.py     the same for libraries that open files in native code
    path_parameters.py  which of their parameters name a file
    hdf5.py, databases.py  those of them that use more files than they name
    attached_databases.py, hdf5_locks.py  what those two cannot redirect
    downloads.py     lets the sessions of one run share what they download
    shared_blocks.py  the same for multiprocessing's named blocks of shared memory
    shared_arrays.py  the same for the SharedArray package
    other_processes.py  spares the processes outside the session, which would go on to write
    children.py      keeps the view in the Pythons that a session starts
    command_lines.py  the parts of their commands that would lose it
    main_script.py   has each of those Pythons run its script as the view shows it
    inherited.py     files that the caller had open for writing before the fork
    shared_values.py  the caller's shared tensors, Values and temporary files
    callers_managers.py  the caller's managers, which would act outside the view
    managed_copies.py, copy_keeper.py  the session's copies of the data in those
    reopening.py     leads an open descriptor to a copy
    overlay.py       on Linux, the kernel gives the same view to every other program
    refreshing.py    has that show the files that a real job has written since they were missed
    landlock.py      on Linux, the kernel refuses a write that went round all of the above
    gate.py          on Linux, judges the system calls that those two would get wrong
    gatekeeper.py    the process that does so
    seccomp.py, system_calls.py  how the kernel holds those calls, and which files they name
    filters.py       the seccomp filters of that and of hdf5_locks.py
    signals.py       keeps a signal from failing a call that is held
    shell_commands.py  keeps a launcher's mkdir or tee working where it would be refused
    shell_scripts.py   puts those commands, and a few others, at the front of PATH
    writing_programs.py  with no help from the kernel, refuses the commonest of the others
    audit.py         without an overlay, Python also refuses such a write if it can see it
    read_only.py     refuses the writes of a live object's hooks in the caller, which has no view
    unseen_writes.py  remembers the writes that the view cannot show to every reader
    writing_lines.py  counts the writes, and remembers their top-level lines for `fix`
    entering.py      sets all of this up

It runs in a session and in every Python that the session starts, workers included, so it imports
only the standard library. The session server makes the store, and the supervisor removes it.
"""
