"""Writes a local file from many threads. Direct and buffered writes leave the same bytes."""

import errno
import os
import threading
from dataclasses import dataclass, field

from tensorkeep import memory
from tensorkeep.memory import BLOCK, Bytes
from tensorkeep.stores import system


@dataclass
class _Edge:
    """A block that several writes share. The last of them to arrive writes it."""

    data: Bytes = field(default_factory=lambda: memory.aligned(BLOCK))
    filled: int = 0


class LocalWriter:
    ordered = False

    def __init__(self, descriptor: int, size: int | None, *, direct: bool) -> None:
        self._descriptor = descriptor
        self._edges: dict[int, _Edge] = {}
        self._lock = threading.Lock()
        self._in_blocks = direct and system.set_direct(descriptor, True)
        if self._in_blocks and size is not None:
            system.reserve(descriptor, memory.round_up(size))

    def write(self, offset: int, data: Bytes) -> None:
        if not self._in_blocks:
            self._write_all(offset, data)
            return
        head = min(-offset % BLOCK, len(data))
        tail = head + (len(data) - head) // BLOCK * BLOCK
        self._write_all(offset + head, data[head:tail])
        self._add_to_edge(offset, data[:head])
        self._add_to_edge(offset + tail, data[tail:])

    def finish(self, *, durable: bool) -> None:
        for start, last in self._edges.items():  # only the file's end can have left a block unfilled
            last.data[last.filled :] = 0
            self._write_all(start, last.data)
            os.ftruncate(self._descriptor, start + last.filled)
        if durable:
            system.sync(self._descriptor)

    def _add_to_edge(self, offset: int, data: Bytes) -> None:
        if not len(data):
            return
        within = offset % BLOCK
        start = offset - within
        with self._lock:
            edge = self._edges.setdefault(start, _Edge())
            edge.data[within : within + len(data)] = data
            edge.filled += len(data)
            if edge.filled < BLOCK:
                return
            del self._edges[start]
        self._write_all(start, edge.data)

    def _write_all(self, offset: int, data: Bytes) -> None:
        may_be_direct = self._in_blocks
        while len(data):
            try:
                count = system.write_at(self._descriptor, offset, data)
            except OSError as error:
                if not may_be_direct or error.errno != errno.EINVAL:
                    raise
                # The mount wants larger blocks, or a short write has left us off a block's start.
                may_be_direct = system.set_direct(self._descriptor, False)
                continue
            if not count:
                raise OSError(errno.EIO, "the device accepts no more bytes")
            offset, data = offset + count, data[count:]
