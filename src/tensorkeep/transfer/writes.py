"""Writes entries: copy a few MiB into a reused buffer, hash the copy, and write that same copy.

So a checksum always describes the bytes in the file, even if a tensor changes during the save.
Only a snapshot, which cannot change, is hashed and written where it lies.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkeep import memory
from tensorkeep.errors import MismatchError, quote
from tensorkeep.format.codec import Codec, Planes
from tensorkeep.format.header import CHUNK_BYTES, DIGEST_BYTES, digest
from tensorkeep.memory import BLOCK, Bytes
from tensorkeep.stores.base import Writer
from tensorkeep.transfer import workers
from tensorkeep.transfer.ferry import Crossing, Ferries
from tensorkeep.transfer.progress import Meter

_FEWEST_THREADS = 8  # writes in flight that it takes to keep one fast disk busy
_MOST_THREADS = 32  # each has one and a half buffers, which is a save's extra memory; to compress takes twice that


class Content(ABC):
    """The bytes of a stored tensor, on demand: little-endian and in C order."""

    nbytes: int
    # False for what must run on the caller's thread, in order: the caller's code, or a device's stream.
    any_thread = True
    crossing: Crossing | None = None

    @abstractmethod
    def fill(self, start: int, out: Bytes) -> None:
        """Copy the bytes from `start` on, a multiple of a block, into `out`."""

    def lend(self, start: int, size: int) -> Bytes | None:
        """Those bytes where they lie, if nobody can change them during the save."""
        return None

    def use(self, ferries: Ferries) -> None:  # noqa: B027
        """From now on, give the bytes by a ferry, if they are on a device that has one."""

    def let_go(self) -> None:  # noqa: B027
        """No more is asked for just now, so drop whatever was made or fetched for `fill`."""

    def digest(self) -> bytes:
        """One hash of all its bytes, to tell contents apart."""
        buffer = np.empty(min(self.nbytes, CHUNK_BYTES), np.uint8)
        digests = []
        for start in range(0, self.nbytes, CHUNK_BYTES):
            self.fill(start, part := buffer[: self.nbytes - start])
            digests.append(digest(part))
        return digest(memoryview(b"".join(digests)))


class Slice(Content):
    """A range of another content, from a multiple of a block on."""

    def __init__(self, whole: Content, start: int, stop: int) -> None:
        self._whole, self._start = whole, start
        self.nbytes, self.any_thread = stop - start, whole.any_thread
        if crossing := whole.crossing:
            self.crossing = crossing._replace(queue=lambda at, out: crossing.queue(start + at, out))

    def fill(self, start: int, out: Bytes) -> None:
        self._whole.fill(self._start + start, out)
        if start + len(out) == self.nbytes:
            self.let_go()

    def let_go(self) -> None:
        self._whole.let_go()


class Run(NamedTuple):
    """A range of a content: the whole of an entry, or one chunk of it."""

    path: str  # for messages
    content: Content
    start: int
    size: int
    planes: Planes | None = None  # if it is to be compressed


class Written(NamedTuple):
    """What a header says of the chunks, in their order."""

    digests: bytearray
    sizes: list[int]  # as stored


@dataclass(slots=True)
class _Window:
    """Chunks that follow each other in the file, and go there in one write."""

    first_chunk: int
    chunks: list[Run]
    buffer: Bytes
    data: Bytes
    offset: int | None  # unknown until the chunks before it have been compressed
    is_lent: bool = False
    found: Written = field(default_factory=lambda: Written(bytearray(), []))

    def parts(self) -> Iterator[tuple[Run, Bytes]]:
        at = 0
        for chunk in self.chunks:
            yield chunk, self.data[at : at + chunk.size]
            at += chunk.size


def write_file(
    writer: Writer, header_size: int, entries: Sequence[Run], seal: Callable[[Written], bytearray], meter: Meter
) -> None:
    """Write the entries, and in front of them the header that `seal` makes from what was written.

    A writer that takes bytes only in order gets the same ones by two passes, of which the first only hashes.
    """
    written = Written(bytearray(), [])

    def record(window: _Window) -> None:
        written.digests.extend(window.found.digests)
        written.sizes.extend(window.found.sizes)
        meter.advance(sum(chunk.size for chunk in window.chunks))

    def compare_and_write(window: _Window) -> None:
        for number, chunk in enumerate(window.chunks):
            at, before = number * DIGEST_BYTES, (window.first_chunk + number) * DIGEST_BYTES
            if (
                window.found.digests[at : at + DIGEST_BYTES] != written.digests[before : before + DIGEST_BYTES]
                or window.found.sizes[number] != written.sizes[window.first_chunk + number]
            ):
                raise MismatchError(
                    f"{quote(chunk.path)} changed while it was being saved, so the output is incomplete. A file "
                    "object takes two passes: leave the state alone until the save returns, and make each Lazy "
                    "repeatable."
                )
        assert window.offset is not None
        writer.write(window.offset, window.data)
        meter.advance(sum(chunk.size for chunk in window.chunks))

    _Pass(header_size, entries, None if writer.ordered else writer, record).run()
    header = memory.aligned(header_size)
    header[:] = np.frombuffer(seal(written), np.uint8)
    writer.write(0, header)
    meter.advance(header_size)
    if writer.ordered:
        _Pass(header_size, entries, None, compare_and_write).run()


class _Pass:
    """Takes each window through the threads, and tells `done` of them in order, on the caller's thread.

    A compressed window goes through twice: to be packed and, once its offset is known, to be written.
    """

    def __init__(
        self, offset: int, entries: Sequence[Run], writer: Writer | None, done: Callable[[_Window], None]
    ) -> None:
        self._end = offset  # of the windows that have their offsets
        self._entries = entries
        self._writer = writer
        self._done = done
        self._total = sum(entry.size for entry in entries)
        self._buffers = workers.Buffers(min(self._total, CHUNK_BYTES) + BLOCK)
        self._codec = Codec() if any(entry.planes for entry in entries) else None
        self._threads = workers.for_disk(_FEWEST_THREADS, _MOST_THREADS // 2 if self._codec else _MOST_THREADS)
        self._packed: deque[_Window] = deque()

    def run(self) -> None:
        threads = min(self._threads, 1 + self._total // CHUNK_BYTES)
        for windows in (self._windows(), self._drain()):
            workers.run(windows, self._work, self._finish, threads=threads, ahead=threads * 3 // 2)
            if not self._packed:
                break

    def _drain(self) -> Iterator[_Window]:
        while self._packed:
            yield self._packed.popleft()

    def _windows(self) -> Iterator[_Window]:
        first_chunk = 0
        for chunks, size in _batches(self._entries):
            yield from self._drain()
            buffer = self._buffers.take()
            if self._codec:
                window = _Window(first_chunk, chunks, buffer, buffer[:size], None)
            else:
                offset, self._end = self._end, self._end + size
                window = _Window(first_chunk, chunks, buffer, buffer[offset % BLOCK :][:size], offset)
                lent = chunks[0].content.lend(chunks[0].start, size) if len(chunks) == 1 else None
                if lent is not None and memory.address(lent) % BLOCK == offset % BLOCK:
                    window.data, window.is_lent = lent, True
            if not all(chunk.content.any_thread for chunk in chunks):
                for chunk, out in window.parts():
                    if not chunk.content.any_thread:
                        chunk.content.fill(chunk.start, out)
            yield window
            first_chunk += len(chunks)

    def _work(self, window: _Window) -> _Window:
        if not window.found.sizes:
            for chunk, out in window.parts():
                if chunk.content.any_thread and not window.is_lent:
                    chunk.content.fill(chunk.start, out)
                window.found.digests.extend(digest(out))
                window.found.sizes.append(chunk.size)
            if self._codec:
                self._pack(self._codec, window)
        elif window.offset and window.offset % BLOCK:  # a direct write needs its address aligned as its offset is
            moved = window.buffer[window.offset % BLOCK :][: len(window.data)]
            moved[:], window.data = window.data, moved
        if self._writer and window.offset is not None:
            self._writer.write(window.offset, window.data)
        return window

    def _pack(self, codec: Codec, window: _Window) -> None:
        scratch, end = self._buffers.take(), 0
        for number, (chunk, data) in enumerate(window.parts()):
            size = window.found.sizes[number] = codec.pack(data, chunk.planes, scratch) if chunk.planes else chunk.size
            if number:
                window.data[end : end + size] = data[:size]
            end += size
        window.data = window.data[:end]
        self._buffers.give(scratch)

    def _finish(self, window: _Window) -> None:
        if window.offset is None:
            window.offset, self._end = self._end, self._end + len(window.data)
            if self._writer:
                self._packed.append(window)
                return
        self._done(window)
        self._buffers.give(window.buffer)


def _batches(entries: Sequence[Run]) -> Iterator[tuple[list[Run], int]]:
    batch: list[Run] = []
    filled = 0
    for entry in entries:
        for at in range(0, entry.size, CHUNK_BYTES):
            size = min(CHUNK_BYTES, entry.size - at)
            if filled + size > CHUNK_BYTES:
                yield batch, filled
                batch, filled = [], 0
            batch.append(entry if size == entry.size else entry._replace(start=entry.start + at, size=size))
            filled += size
    if batch:
        yield batch, filled
