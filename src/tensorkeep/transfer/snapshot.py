"""A copy of a state's bytes, so that training can go on while the copy is written."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensorkeep import memory
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.memory import Bytes
from tensorkeep.transfer import workers
from tensorkeep.transfer.ferry import Berth
from tensorkeep.transfer.writes import Content

_LINE = 64  # every copy starts on a line of the CPU's cache, and a large one on a block, for direct writes
_ROOM_TO_GROW = 16  # one part in this many, which costs nothing until it is touched
_QUEUED_AT_ONCE = 64 << 20  # a device makes a strided tensor's part contiguous first, in memory of its own

_Job: TypeAlias = list[tuple[Content, int, Bytes]]


class Copy(Content):
    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.nbytes = len(data)

    def fill(self, start: int, out: Bytes) -> None:
        memory.copy(out, self.data[start : start + len(out)])

    def lend(self, start: int, size: int) -> Bytes | None:
        return self.data[start : start + size]


class Staging:
    """The memory of one snapshot at a time. Using it again spares the page faults, which are most of a copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._berth: Berth | None = None  # if that memory is pinned

    def snapshot(self, contents: Sequence[Content]) -> list[Copy]:
        starts, size = [], 0
        for content in contents:
            starts.append(memory.round_up(size, memory.BLOCK if content.nbytes >= CHUNK_BYTES // 2 else _LINE))
            size = starts[-1] + content.nbytes
        crossing = next((content.crossing for content in contents if content.crossing and content.nbytes), None)
        if not size <= len(self._memory) <= 2 * size or (crossing and not self._berth):
            self.release()
            room = size + size // _ROOM_TO_GROW
            self._berth = Berth(crossing.ferry.streams, room, crossing.device) if crossing else None
            self._memory = self._berth.data if self._berth else memory.aligned(room)
        copies = [Copy(self._memory[at : at + one.nbytes]) for at, one in zip(starts, contents, strict=True)]
        threads = min(workers.cores(), 1 + size // CHUNK_BYTES)
        try:
            self._queue(contents, copies)
            workers.run(_jobs(contents, copies), _fill, lambda _: None, threads=threads, ahead=4 * threads)
        finally:
            if self._berth:
                self._berth.wait()
        return copies

    def _queue(self, contents: Sequence[Content], copies: Sequence[Copy]) -> None:
        """Devices copy straight into the snapshot, while the threads copy the rest."""
        for content, copy in zip(contents, copies, strict=True):
            if self._berth and (crossing := content.crossing):
                with self._berth.queueing(crossing.device, crossing.ferry.marks[crossing.device]):
                    for start in range(0, content.nbytes, _QUEUED_AT_ONCE):
                        crossing.queue(start, copy.data[start : start + _QUEUED_AT_ONCE])


def _jobs(contents: Sequence[Content], copies: Sequence[Copy]) -> Iterator[_Job]:
    job: _Job = []
    filled = 0
    for content, copy in zip(contents, copies, strict=True):
        for start in range(0, 0 if content.crossing else content.nbytes, CHUNK_BYTES):
            out = copy.data[start : start + CHUNK_BYTES]
            if not content.any_thread:
                content.fill(start, out)
                continue
            job.append((content, start, out))
            filled += len(out)
            if filled >= CHUNK_BYTES:
                yield job
                job, filled = [], 0
    yield job


def _fill(job: _Job) -> None:
    for content, start, out in job:
        content.fill(start, out)
