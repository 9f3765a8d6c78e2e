"""Tells how a descriptor is open, and leads it to another file. It runs on POSIX, in a session."""

import os


def access_of(descriptor: int) -> int:
    """The flags with which os.open gives the same access, such as O_WRONLY | O_APPEND."""
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)


def replace_descriptor(descriptor: int, opened: int) -> None:
    """Make `descriptor` lead to the file of `opened`, at its old position, and close `opened`."""
    os.lseek(opened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(opened, descriptor, os.get_inheritable(descriptor))
    os.close(opened)
