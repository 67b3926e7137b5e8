"""A reader for one of very many files, which holds no descriptor between reads."""

from collections.abc import Callable
from contextlib import closing

from tensorkeep.memory import Bytes
from tensorkeep.stores.base import Reader

# This many files of a checkpoint are held open, which keeps them readable even if a save replaces them.
# Any more are opened for each read, to stay well within the usual limit on descriptors.
MOST_HELD_OPEN = 96


class Reopening(Reader):
    """For a file whose name is never given to other bytes."""

    parallel = True

    def __init__(self, open_file: Callable[[], Reader]) -> None:
        self._open = open_file
        with closing(open_file()) as reader:
            self.size, self.distant = reader.size, reader.distant
        self._kept = reader if reader.distant else None  # it needs no descriptor, and to open it costs a request

    def read(self, offset: int, into: Bytes, *, direct: bool = False) -> int:
        if self._kept:
            return self._kept.read(offset, into)
        with closing(self._open()) as reader:
            return reader.read(offset, into, direct=direct and reader.prefers_direct(offset, len(into)))

    def forget(self) -> None:
        if self._kept:
            self._kept.forget()

    def prefers_direct(self, offset: int, size: int, *, shared: bool = False) -> bool:
        if self._kept:
            return False
        with closing(self._open()) as reader:
            return reader.prefers_direct(offset, size, shared=shared)

    def map(self) -> Bytes | None:
        if self._kept:
            return None
        with closing(self._open()) as reader:
            return reader.map()

    def close(self) -> None:
        self.forget()
