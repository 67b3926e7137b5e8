"""Host memory: arrays over addresses, aligned buffers, and advice to the kernel.

Advice only ever changes speed. Where the system takes none, everything else works the same.
"""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]  # flat and contiguous; NumPy copies these without the GIL

BLOCK = 4096  # what direct I/O aligns addresses, offsets and lengths to
_HUGE_PAGE = 2 << 20
_WORTH_THE_GIL = 64 << 10
_MADV_POPULATE_WRITE = 23  # Linux 5.14

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
if _libc:
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]


class _Region:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, start: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "|u1"}


def at(start: int, size: int, owner: object) -> Bytes:
    """The bytes at an address, which `owner` keeps alive.

    This is how we reach a torch tensor: `.numpy()` would make its storage unresizable for good.
    """
    return np.asarray(_Region(start, size, owner)) if size else np.empty(0, np.uint8)


def copy(out: Bytes, data: Bytes) -> None:
    """A short copy keeps the GIL: handing it to another thread and back would take longer."""
    if len(data) < _WORTH_THE_GIL:
        out.data[:] = data.data
    else:
        out[:] = data


@contextmanager
def collector_paused() -> Iterator[None]:
    """While an index of many objects is made. Each pass of Python's collector walks the whole process, in vain."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def round_up(size: int, multiple: int = BLOCK) -> int:
    return size + -size % multiple


def aligned(size: int) -> Bytes:
    """An untouched buffer that direct I/O accepts."""
    # One run of huge pages is also one segment for the disk's controller, not a thousand.
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else BLOCK
    block = _mapped(size + boundary) if size >= _HUGE_PAGE else np.empty(size + boundary, np.uint8)
    start = -address(block) % boundary
    buffer = block[start : start + size]
    prefer_huge_pages(buffer)
    return buffer


def _mapped(size: int) -> Bytes:
    """Apart from the allocator, which would keep it after the call that needed it."""
    try:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    except OSError:  # then the allocator has some, or raises MemoryError
        return np.empty(size, np.uint8)


def prefer_huge_pages(fresh: Bytes) -> None:
    """Spare memory that is about to be filled a page fault for every 4 KiB."""
    if _libc and len(fresh) >= _HUGE_PAGE:
        lead = address(fresh) % mmap.PAGESIZE
        _libc.madvise(address(fresh) - lead, len(fresh) + lead, getattr(mmap, "MADV_HUGEPAGE", 0))


def prefault(fresh: Bytes) -> None:
    """Take the page faults of memory that is about to be filled in one call, and not one by one."""
    if _libc:
        lead = address(fresh) % mmap.PAGESIZE
        _libc.madvise(address(fresh) - lead, len(fresh) + lead, _MADV_POPULATE_WRITE)


def discard(spent: Bytes) -> None:
    """Give back the pages that lie wholly within `spent`, which must not be read again."""
    lead = -address(spent) % mmap.PAGESIZE
    size = (len(spent) - lead) // mmap.PAGESIZE * mmap.PAGESIZE
    if _libc and size > 0:
        _libc.madvise(address(spent) + lead, size, mmap.MADV_DONTNEED)


def resident_share(mapped: Bytes) -> float | None:
    """How much of a file mapping's range is in the page cache, if the system tells."""
    lead = address(mapped) % mmap.PAGESIZE
    pages = np.empty(-(-(len(mapped) + lead) // mmap.PAGESIZE), np.uint8)
    if not _libc or _libc.mincore(address(mapped) - lead, len(mapped) + lead, address(pages)):
        return None
    return (len(pages) - pages.tobytes().count(0)) / len(pages)
