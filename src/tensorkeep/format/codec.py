"""Compresses one chunk on its own: its elements are split into byte planes, and each plane goes to zstd.

A float's exponent is nearly all that compresses, and in a plane of its own it is not diluted by the mantissa.
"""

import struct
import threading
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorkeep.memory import Bytes

NAME = "planes-zstd"
MOST_SHRINKAGE = 1 << 15  # zstd needs four bytes for 128 KiB

_LEAD = struct.Struct("<QBB")  # the checksum of all that follows it, the width, and the rotation
_CHECKSUM_BYTES = 8
_WIDTHS = (1, 2, 4, 8)
_SLAB = 256 << 10  # bytes that stay in the CPU's cache through the passes of a split or a join
_SAMPLE = 16 << 10  # of a long plane: if this much from each of a few places is noise, so is the rest
# These leave little but Huffman coding, which is what planes need, at five times the speed of level 1.
_FOR_PLANES = {"window_log": 17, "hash_log": 6, "chain_log": 6, "search_log": 1, "min_match": 7, "target_length": 0}


class Planes(NamedTuple):
    width: int = 1
    # Turning the bits left by one moves the sign away, and puts an 8-bit exponent into one byte.
    rotation: int = 0


def planes_for(dtype: str, itemsize: int) -> Planes:
    width = itemsize // 2 if "complex" in dtype else itemsize
    return Planes(width, dtype in ("bfloat16", "float32", "complex64")) if width in _WIDTHS else Planes()


class _Tools(threading.local):
    def __init__(self) -> None:
        import zstandard

        self.zstd = zstandard
        settings = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, **_FOR_PLANES)
        self.for_planes = zstandard.ZstdCompressor(compression_params=settings)
        self.for_bytes = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()
        self.slabs = np.empty((2, _SLAB), np.uint8)


class Codec:
    """For one transfer, from any of its threads."""

    def __init__(self) -> None:
        self._tools = _Tools()

    def pack(self, data: Bytes, planes: Planes, scratch: Bytes) -> int:
        """Replace the start of `data` by its packed form, and return that length. If it is no shorter, do nothing."""
        rows = self._split(data, planes, scratch[: len(data)].reshape(planes.width, -1))
        compressor = self._tools.for_bytes if planes.width == 1 else self._tools.for_planes
        parts = [_squeeze(compressor, row) for row in rows]
        lead = _LEAD.pack(0, *planes) + struct.pack(f"<{planes.width}I", *map(len, parts))
        size = len(lead) + sum(map(len, parts))
        if size >= len(data):
            return len(data)
        np.concatenate([np.frombuffer(lead, np.uint8), *parts], out=data[:size])
        data[:_CHECKSUM_BYTES].view("<u8")[0] = _checksum(data[:size])
        return size

    def unpack(self, packed: Bytes, out: Bytes) -> bool:
        """False if it is damaged or does not fill `out` exactly. It never takes more memory than that."""
        try:
            checksum, width, rotation = _LEAD.unpack_from(packed.data)
            sizes = struct.unpack_from(f"<{width}I", packed.data, _LEAD.size)
        except struct.error:
            return False
        at = _LEAD.size + 4 * width
        if width not in _WIDTHS or len(out) % width or rotation > (width > 1) or at + sum(sizes) != len(packed):
            return False
        if checksum != _checksum(packed):  # zstd ignores some bits, and a flip of those must show too
            return False
        rows = []
        for size in sizes:
            row = self._expand(packed[at : at + size], len(out) // width)
            if row is None:
                return False
            rows.append(row)
            at += size
        self._join(rows, rotation, out)
        return True

    def _expand(self, part: Bytes, length: int) -> Bytes | None:
        if len(part) == length:
            return part
        tools = self._tools
        try:
            if tools.zstd.frame_content_size(part.data) != length:
                return None
            return np.frombuffer(tools.decompressor.decompress(part.data, allow_extra_data=False), np.uint8)
        except tools.zstd.ZstdError:
            return None

    def _split(self, data: Bytes, planes: Planes, rows: Bytes) -> Bytes:
        width = planes.width
        for start in range(0, len(data), _SLAB):
            slab = data[start : start + _SLAB]
            if planes.rotation:
                slab = self._rotate(slab, width, 1, self._tools.slabs[0, : len(slab)])
            for plane, row in enumerate(rows):
                row[start // width : (start + len(slab)) // width] = slab[plane::width]
        return rows

    def _join(self, rows: list[Bytes], rotation: int, out: Bytes) -> None:
        width = len(rows)
        for start in range(0, len(out), _SLAB):
            target = out[start : start + _SLAB]
            slab = self._tools.slabs[0, : len(target)] if rotation else target
            for plane, row in enumerate(rows):
                slab[plane::width] = row[start // width : (start + len(slab)) // width]
            if rotation:
                self._rotate(slab, width, 8 * width - 1, target)

    def _rotate(self, data: Bytes, width: int, left: int, out: Bytes) -> Bytes:
        values, result, spare = (part.view(f"<u{width}") for part in (data, out, self._tools.slabs[1, : len(data)]))
        np.right_shift(values, 8 * width - left, out=spare)
        np.multiply(values, 1 << left, out=result)
        np.bitwise_or(result, spare, out=result)
        return out


def _squeeze(compressor: Any, row: Bytes) -> Bytes:
    """A zstd frame, or the plane itself if that is no longer."""
    if len(row) >= 16 * _SAMPLE:
        samples = (row[start : start + _SAMPLE] for start in np.linspace(0, len(row) - _SAMPLE, 4, dtype=int))
        if all(len(compressor.compress(sample.data)) >= _SAMPLE for sample in samples):
            return row
    frame = compressor.compress(row.data)
    return np.frombuffer(frame, np.uint8) if len(frame) < len(row) else row


def _checksum(packed: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(packed[_CHECKSUM_BYTES:].data)
