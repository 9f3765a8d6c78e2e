"""Tools for following processes and ending them. Each file says which processes run it.

journal.py      the events and the status that a process writes, and that others read
stacks.py       the stack of a process that has crashed or hangs
waiting.py      the object that a stuck thread waits for
hangs.py        telling a hang from slow work
stopping.py     letting processes finish their samples
reaping.py      killing the processes that we started
leftovers.py    removing their semaphores and shared memory
output.py       passing on what they print
isolation.py    cutting a fork loose from its parent
callers_fork.py  forking the user's own process
descriptors.py  open descriptors, and the objects that hold them
memory.py       the memory that a process has taken for itself
"""
