"""The first bytes of a file, which say what it is."""

import numpy as np

from tensorkeep.format import container, header, limits
from tensorkeep.stores import stream
from tensorkeep.stores.base import Reader


class Prefix:
    """Grows forward only, and only as far as asked, so that it works on a pipe."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._data = np.empty(0, np.uint8)

    def first(self, size: int) -> memoryview:
        """Fewer bytes only if the file ends."""
        known = len(self._data)
        if size > known:
            grown = np.empty(size, np.uint8)
            grown[:known] = self._data
            self._data = grown[: known + self.reader.read(known, grown[known:])]
        return self._data.data[:size]

    def any_order(self) -> Reader:
        """The reader, for a format that goes back. A pipe then keeps in memory what it passes."""
        stream.hold(self.reader, self.first)
        return self.reader

    def declared_length(self) -> int:
        return int.from_bytes(self.first(container.LENGTH_BYTES), "little")

    def header(self) -> memoryview | None:
        """A safetensors header with its length in front, if the file can be said to begin with one."""
        length, size = self.declared_length(), self.reader.size
        end = container.LENGTH_BYTES + length
        if not 0 < length <= limits.HEADER_BYTES or (size is not None and end > size):
            return None
        raw = self.first(end)
        return raw if len(raw) == end else None

    def is_ours(self) -> bool:
        raw = self.header()
        return header.is_ours(self.first(header.MARK_END) if raw is None else raw)
