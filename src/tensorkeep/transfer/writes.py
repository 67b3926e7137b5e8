"""Writes entries: copy a few MiB into a reused buffer, hash the copy, and write that same copy.

So a checksum always describes the bytes in the file, even if a tensor changes during the save.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorkeep import memory
from tensorkeep.errors import MismatchError, quote
from tensorkeep.format.header import CHUNK_BYTES, DIGEST_BYTES, digest
from tensorkeep.memory import BLOCK, Bytes
from tensorkeep.stores.base import Writer
from tensorkeep.transfer import workers
from tensorkeep.transfer.progress import Meter

_THREADS = 8  # writes in flight that it takes to keep a fast disk busy
_AHEAD = 12  # buffers: with the chunk size, this is a save's extra memory


class Content(ABC):
    """The bytes of a stored tensor, on demand: little-endian and in C order."""

    nbytes: int
    # False for what must run on the caller's thread, in order: the caller's code, or a device's stream.
    any_thread = True

    @abstractmethod
    def fill(self, start: int, out: Bytes) -> None:
        """Copy the bytes from `start` on, a multiple of a block, into `out`."""

    def digest(self) -> bytes:
        """One hash of all its bytes, to tell contents apart."""
        buffer = np.empty(min(self.nbytes, CHUNK_BYTES), np.uint8)
        digests = []
        for start in range(0, self.nbytes, CHUNK_BYTES):
            self.fill(start, part := buffer[: self.nbytes - start])
            digests.append(digest(part))
        return digest(memoryview(b"".join(digests)))


class Run(NamedTuple):
    """A range of a content: the whole of an entry, or one chunk of it."""

    path: str  # for messages
    content: Content
    start: int
    size: int


class _Window(NamedTuple):
    """Chunks that follow each other in the file, and go there in one write."""

    offset: int
    first_chunk: int
    chunks: list[Run]
    buffer: Bytes
    data: Bytes

    def parts(self) -> Iterator[tuple[Run, Bytes]]:
        at = 0
        for chunk in self.chunks:
            yield chunk, self.data[at : at + chunk.size]
            at += chunk.size


def write_file(
    writer: Writer, header_size: int, entries: Sequence[Run], seal: Callable[[bytes], bytearray], meter: Meter
) -> None:
    """Write the entries, and in front of them the header that `seal` makes from their digests.

    A writer that takes bytes only in order gets the same ones by two passes, of which the first only hashes.
    """
    digests = bytearray()

    def record(window: _Window, found: bytes) -> None:
        digests.extend(found)
        meter.advance(len(window.data))

    def compare_and_write(window: _Window, found: bytes) -> None:
        for number, chunk in enumerate(window.chunks):
            at, before = number * DIGEST_BYTES, (window.first_chunk + number) * DIGEST_BYTES
            if found[at : at + DIGEST_BYTES] != digests[before : before + DIGEST_BYTES]:
                raise MismatchError(
                    f"{quote(chunk.path)} changed while it was being saved, so the output is incomplete. A file "
                    "object takes two passes: leave the state alone until the save returns, and make each Lazy "
                    "repeatable."
                )
        writer.write(window.offset, window.data)
        meter.advance(len(window.data))

    _each_window(header_size, entries, None if writer.ordered else writer, record)
    header = memory.aligned(header_size)
    header[:] = np.frombuffer(seal(bytes(digests)), np.uint8)
    writer.write(0, header)
    meter.advance(header_size)
    if writer.ordered:
        _each_window(header_size, entries, None, compare_and_write)


def _each_window(
    offset: int, entries: Sequence[Run], writer: Writer | None, done: Callable[[_Window, bytes], None]
) -> None:
    total = sum(entry.size for entry in entries)
    buffers = workers.Buffers(min(total, CHUNK_BYTES) + BLOCK)

    def windows() -> Iterator[_Window]:
        at, first_chunk = offset, 0
        for chunks, size in _batches(entries):
            buffer = buffers.take()
            window = _Window(at, first_chunk, chunks, buffer, buffer[at % BLOCK : at % BLOCK + size])
            if not all(chunk.content.any_thread for chunk in chunks):
                for chunk, out in window.parts():
                    if not chunk.content.any_thread:
                        chunk.content.fill(chunk.start, out)
            yield window
            at, first_chunk = at + size, first_chunk + len(chunks)

    def work(window: _Window) -> tuple[_Window, bytes]:
        found = []
        for chunk, out in window.parts():
            if chunk.content.any_thread:
                chunk.content.fill(chunk.start, out)
            found.append(digest(out))
        if writer:
            writer.write(window.offset, window.data)
        return window, b"".join(found)

    def finish(result: tuple[_Window, bytes]) -> None:
        done(*result)
        buffers.give(result[0].buffer)

    workers.run(windows(), work, finish, threads=min(_THREADS, 1 + total // CHUNK_BYTES), ahead=_AHEAD)


def _batches(entries: Sequence[Run]) -> Iterator[tuple[list[Run], int]]:
    batch: list[Run] = []
    filled = 0
    for entry in entries:
        for at in range(0, entry.size, CHUNK_BYTES):
            size = min(CHUNK_BYTES, entry.size - at)
            if filled + size > CHUNK_BYTES:
                yield batch, filled
                batch, filled = [], 0
            batch.append(entry if size == entry.size else Run(entry.path, entry.content, entry.start + at, size))
            filled += size
    if batch:
        yield batch, filled
