"""Files that live in the launcher's memory. No clean-up can remove one, and no full disk can refuse it."""

import ctypes
import os
from typing import Self

from launcher.supervisor.processes.reactor import Reactor

_MFD_CLOEXEC = 1  # from memfd_create(2)
_MOST_BYTES_FREED_AT_ONCE = 32 << 20


class MemoryFile:
    """A child opens it by `path`, which is valid until `close`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        pid = os.readlink("/proc/self")  # not getpid(), since /proc may belong to another pid namespace
        self.path = f"/proc/{pid}/fd/{descriptor}"

    @classmethod
    def create(cls, name: str, contents: bytes = b"") -> Self:
        file = cls(memory_descriptor(name))
        with open(file.descriptor, "wb", closefd=False) as writer:
            writer.write(contents)
        return file

    def duplicate(self) -> Self:
        """The same file, under a path with a life of its own."""
        return type(self)(os.dup(self.descriptor))

    def close(self) -> None:
        os.close(self.descriptor)

    def release(self, reactor: Reactor) -> None:
        """Closes it without holding up the loop. The last close frees the memory, and gigabytes can take a second."""
        if os.fstat(self.descriptor).st_size <= _MOST_BYTES_FREED_AT_ONCE:
            self.close()
            return
        try:
            reactor.run_in_thread(self.close)
        except RuntimeError:  # there is a limit on threads
            self.close()


def memory_descriptor(name: str) -> int:
    # Through libc, because portable builds of Python lack os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = int(libc.memfd_create(name.encode(), _MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
