"""A CRC-32 over a whole extent, as a zip has for each member.

It is computed chunk by chunk, on any thread, and joined at the end. Once it has passed, the chunks' own values
are known, and a later read of one chunk is checked alone.
"""

import threading
from collections.abc import Mapping

from tensorkeep.memory import Bytes


def crc32(data: Bytes | bytes | memoryview, before: int = 0) -> int:
    from zlib_ng import zlib_ng  # ten times as fast as zlib's, and without the GIL

    return zlib_ng.crc32(data, before)


class Crc:
    """A source keeps one for each extent for as long as it is open."""

    __slots__ = ("before", "chunks", "expected", "lock")

    def __init__(self, expected: int, before: int = 0) -> None:
        """`before` is the CRC of any bytes that `expected` covers in front of the extent."""
        self.expected = expected
        self.before = before
        self.chunks: Mapping[int, int] | None = None  # by their start
        self.lock = threading.Lock()

    def accept(self, chunks: Mapping[int, int], size: int, chunk_size: int) -> bool:
        from zlib_ng import zlib_ng

        value = self.before
        for start in range(0, size, chunk_size):
            value = zlib_ng.crc32_combine(value, chunks[start], min(chunk_size, size - start))
        if value == self.expected:
            self.chunks = chunks
        return value == self.expected
