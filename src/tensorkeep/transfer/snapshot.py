"""A copy of a state's bytes, so that training can go on while the copy is written."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensorkeep import memory
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.memory import Bytes
from tensorkeep.transfer import workers
from tensorkeep.transfer.writes import Content

_LINE = 64  # every copy starts on a line of the CPU's cache
_ROOM_TO_GROW = 16  # one part in this many, which costs nothing until it is touched

_Job: TypeAlias = list[tuple[Content, int, Bytes]]


class Copy(Content):
    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.nbytes = len(data)

    def fill(self, start: int, out: Bytes) -> None:
        memory.copy(out, self.data[start : start + len(out)])


class Staging:
    """The memory of one snapshot at a time. Using it again spares the page faults, which are most of a copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def snapshot(self, contents: Sequence[Content]) -> list[Copy]:
        size = sum(memory.round_up(content.nbytes, _LINE) for content in contents)
        if not size <= len(self._memory) <= 2 * size:
            self.release()
            self._memory = memory.aligned(size + size // _ROOM_TO_GROW)
        copies, at = [], 0
        for content in contents:
            copies.append(Copy(self._memory[at : at + content.nbytes]))
            at += memory.round_up(content.nbytes, _LINE)
        threads = min(workers.cores(), 1 + size // CHUNK_BYTES)
        workers.run(_jobs(contents, copies), _fill, lambda _: None, threads=threads, ahead=4 * threads)
        return copies


def _jobs(contents: Sequence[Content], copies: Sequence[Copy]) -> Iterator[_Job]:
    job: _Job = []
    filled = 0
    for content, copy in zip(contents, copies, strict=True):
        for start in range(0, content.nbytes, CHUNK_BYTES):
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
