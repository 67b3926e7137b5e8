"""Writes a file from front to back, as other libraries' formats want it. Threads fetch what comes next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkeep import memory
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.memory import Bytes
from tensorkeep.stores.base import Writer
from tensorkeep.transfer import workers
from tensorkeep.transfer.crc import crc32
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.writes import Content

_THREADS = 4
_AHEAD = 8  # batches of a chunk or two: this is the extra memory


class Recoded(NamedTuple):
    """A content whose chunks pass through a function, and then take `nbytes` in all."""

    content: Content
    recode: Callable[[Bytes], bytes]
    nbytes: int


class Checksum(NamedTuple):
    """Bytes that are made at their turn, from the CRC-32 of all since the `Checksum` before."""

    make: Callable[[int], bytes]
    nbytes: int


Part: TypeAlias = bytes | Content | Recoded | Checksum
_Ready: TypeAlias = bytes | Bytes | Checksum
_Job: TypeAlias = _Ready | tuple[Content, int, Callable[[Bytes], bytes] | None]


def size_of(parts: Iterable[Part]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def chunks(content: Content) -> Iterator[Bytes]:
    return (_chunk(content, start) for start in range(0, content.nbytes, CHUNK_BYTES))


class Sequential:
    """A file, planned in full: its size is known before any byte."""

    exact = True

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self.size = size_of(parts)

    def write(self, writer: Writer, meter: Meter) -> None:
        output = _Output(writer, meter, any(isinstance(part, Checksum) for part in self._parts))
        threads = min(_THREADS, 1 + self.size // CHUNK_BYTES)
        workers.run(self._batches(), lambda batch: list(map(_serve, batch)), output.take, threads=threads, ahead=_AHEAD)
        output.flush()
        assert output.offset == self.size

    def _batches(self) -> Iterator[list[_Job]]:
        """Handing a small part to a thread by itself would cost more than fetching it."""
        batch: list[_Job] = []
        filled = 0
        for job, size in self._jobs():
            batch.append(job)
            filled += size
            if filled >= CHUNK_BYTES:
                yield batch
                batch, filled = [], 0
        yield batch

    def _jobs(self) -> Iterator[tuple[_Job, int]]:
        for part in self._parts:
            if isinstance(part, (bytes, Checksum)):
                yield part, size_of([part])
                continue
            content, recode = (part.content, part.recode) if isinstance(part, Recoded) else (part, None)
            for start in range(0, content.nbytes, CHUNK_BYTES):
                job = (content, start, recode)
                yield job if content.any_thread else _serve(job), min(CHUNK_BYTES, content.nbytes - start)


def _chunk(content: Content, start: int) -> Bytes:
    data = np.empty(min(CHUNK_BYTES, content.nbytes - start), np.uint8)
    content.fill(start, data)
    return data


def _serve(job: _Job) -> _Ready:
    if isinstance(job, (bytes, np.ndarray, Checksum)):
        return job
    content, start, recode = job
    return recode(_chunk(content, start)) if recode else _chunk(content, start)


class _Output:
    """Gathers bytes into whole blocks, so that they may bypass the page cache."""

    def __init__(self, writer: Writer, meter: Meter, sums: bool) -> None:
        self._writer = writer
        self._meter = meter
        self._sums = sums
        self._buffer = memory.aligned(CHUNK_BYTES)
        self._filled = self._crc = self.offset = 0

    def take(self, batch: list[_Ready]) -> None:
        for ready in batch:
            self._add(ready)

    def _add(self, ready: _Ready) -> None:
        if isinstance(ready, Checksum):
            ready, self._crc = ready.make(self._crc), 0
        elif self._sums:
            self._crc = crc32(ready, self._crc)
        data = np.frombuffer(ready, np.uint8)
        while len(data):
            count = min(len(data), CHUNK_BYTES - self._filled)
            self._buffer[self._filled : self._filled + count] = data[:count]
            self._filled, data = self._filled + count, data[count:]
            if self._filled == CHUNK_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._filled:
            self._writer.write(self.offset, self._buffer[: self._filled])
            self._meter.advance(self._filled)
            self.offset, self._filled = self.offset + self._filled, 0
