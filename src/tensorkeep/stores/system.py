"""The system calls that differ between platforms and mounts, each with one meaning everywhere."""

import errno
import mmap
import os
import sys
import threading

from tensorkeep.memory import Bytes

if sys.platform != "win32":
    import fcntl

O_BINARY: int = getattr(os, "O_BINARY", 0)
O_DIRECT: int = getattr(os, "O_DIRECT", 0)
# Ways for a mount to say that it does not do something, as opposed to having failed at it.
REFUSALS = frozenset({errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENODEV, errno.ENOTTY})

# Without it, Linux refuses a private writable mapping that is larger than memory.
_MAP_NORESERVE: int = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_position_lock = threading.Lock()


def read_at(descriptor: int, offset: int, into: Bytes) -> int:
    """One read, which may be short."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [into.data], offset)
    with _position_lock, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(into.data)


def write_at(descriptor: int, offset: int, data: Bytes) -> int:
    """One write, which may be short."""
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data.data, offset)
    with _position_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data.data)


def set_direct(descriptor: int, direct: bool) -> bool:
    """Switch direct I/O on or off, and return whether it is now on."""
    if sys.platform == "win32" or not O_DIRECT:
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (O_DIRECT if direct else 0))
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
        return False
    return direct


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks, so that direct writes run in parallel and a full disk shows at once."""
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in REFUSALS:
            raise


def sync(descriptor: int) -> None:
    """Never retried: after a failed sync the kernel may drop the data and report success."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync there stops at the drive's cache
            return
        except OSError as error:
            if error.errno not in REFUSALS:
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder that may be written to and not read cannot be synced alone
        os.sync()
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
    finally:
        os.close(descriptor)


def hold(descriptor: int, *, wait: bool = True) -> None:
    """Mark a file as a live process's, if the mount has locks. The kernel lifts the mark at its death."""
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in REFUSALS | {errno.ENOLCK}:
                raise


def remove_unless_held(path: str) -> None:
    """Raises OSError if the file is held, or if the mount cannot tell."""
    if sys.platform == "win32":
        os.unlink(path)  # refused there while the file is open
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(path)
    finally:
        os.close(descriptor)


def map_private(descriptor: int, *, writable: bool) -> mmap.mmap | None:
    """Map a whole file, or return None on a mount that cannot. Lack of memory stays an error."""
    try:
        if sys.platform == "win32":
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE, prot=protection)
    except OSError as error:
        if error.errno not in REFUSALS | {errno.EACCES, errno.EPERM}:
            raise
        return None
