"""Moves bytes between a device and the host through pinned memory, on side streams, so that copies overlap other work.

Two rules keep it right. A side stream starts only after the work that the caller had queued. And nobody touches,
reuses or frees a berth's memory before its streams have been waited for.
"""

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorkeep import memory
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.memory import Bytes


class Streams(Protocol):
    """What a framework does for a ferry."""

    def mark(self, device: Any) -> object:
        """Stands for the work that this thread has queued so far."""

    def open(self, device: Any) -> Any:
        """A side stream."""

    def queueing(self, stream: Any, after: Any) -> AbstractContextManager[object]:
        """Within it, this thread's copies go to the stream, and begin after a mark."""

    def wait(self, stream: Any) -> None: ...

    def pin(self, data: Bytes, device: Any) -> Callable[[], object]:
        """Returns what undoes it."""


class Berth:
    """Pinned memory, and a side stream for each device that copies to or from it. For one thread at a time."""

    def __init__(self, streams: Streams, size: int, device: Hashable) -> None:
        self.data = memory.aligned(size)
        self._streams = streams
        self._open: dict[Hashable, Any] = {}
        ending = weakref.finalize(self, _release, streams, self._open, streams.pin(self.data, device), self.data)
        ending.atexit = False  # the device may be gone by then

    def queueing(self, device: Hashable, after: object) -> AbstractContextManager[object]:
        if device not in self._open:
            self._open[device] = self._streams.open(device)
        return self._streams.queueing(self._open[device], after)

    def wait(self) -> None:
        for stream in self._open.values():
            self._streams.wait(stream)


class Ferry:
    """For one save or load. It has as many berths as threads have used it at once."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.marks: dict[Hashable, object] = {}
        self._free: deque[Berth] = deque()

    def expect(self, device: Hashable) -> None:
        """On the caller's thread, once all the work that a device's tensors wait for has been queued."""
        if device not in self.marks:
            self.marks[device] = self.streams.mark(device)

    def fetch(self, device: Hashable, queue: Callable[[Bytes], None], out: Bytes) -> None:
        """Fill at most a chunk, from any thread."""
        try:
            berth = self._free.pop()
        except IndexError:
            berth = Berth(self.streams, CHUNK_BYTES, device)
        with berth.queueing(device, self.marks[device]):
            queue(berth.data[: len(out)])
        berth.wait()
        out[:] = berth.data[: len(out)]
        self._free.append(berth)


Ferries: TypeAlias = dict[Streams, Ferry]  # those of one call, each made when it is first needed


class Crossing(NamedTuple):
    """How a tensor on a device gives its bytes by a ferry."""

    ferry: Ferry
    device: Hashable
    queue: Callable[[int, Bytes], None]  # as `Content.fill`, but it only queues the copy

    def fill(self, start: int, out: Bytes) -> None:
        for at in range(0, len(out), CHUNK_BYTES):
            self.ferry.fetch(self.device, partial(self.queue, start + at), out[at : at + CHUNK_BYTES])


def _release(streams: Streams, opened: dict[Hashable, Any], unpin: Callable[[], object], data: Bytes) -> None:
    for stream in opened.values():
        streams.wait(stream)
    unpin()
