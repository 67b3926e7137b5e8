"""The safetensors container: a length, a JSON header, and entries that tile the rest exactly."""

import math
from collections.abc import Iterable

import msgspec

from tensorkeep import dtypes
from tensorkeep.errors import CorruptError, FormatError, quote
from tensorkeep.format.check import check_shape
from tensorkeep.format.manifest import Count
from tensorkeep.strides import Shape

LENGTH_BYTES = 8
METADATA = "__metadata__"


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw])
_metadata = msgspec.json.Decoder(dict[str, str] | None)
_entry = msgspec.json.Decoder(Entry)


def entry_type(dtype: dtypes.DType, shape: Shape) -> tuple[str, Shape] | None:
    """The dtype and shape that a header gives such a tensor, or None if safetensors has none."""
    if dtype.tag == "F4":  # its shapes count halves of a byte
        return ("F4", (*shape[:-1], shape[-1] * 2)) if shape else None
    return (dtype.tag, shape) if dtype.tag else None


def tensor_type(name: str, entry: Entry) -> tuple[dtypes.DType, Shape]:
    """The reverse of `entry_type`, checked against the entry's size."""
    dtype, shape = dtypes.TAGGED.get(entry.dtype), entry.shape
    if dtype is None:
        raise FormatError(f"tensor {quote(name)} has the dtype {quote(entry.dtype)}, which this release cannot read.")
    if dtype.tag == "F4" and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    if check_shape(dtype.name, shape) * math.prod(shape) != entry.size:
        raise malformed(f"the shape of {quote(name)} does not match its size")
    return dtype, shape


def split(text: memoryview) -> tuple[dict[str, str], dict[str, msgspec.Raw]]:
    """A header's metadata, and its entries still unparsed."""
    try:
        fields = _top_level.decode(text)
        return _metadata.decode(fields.pop(METADATA, b"null")) or {}, fields
    except (ValueError, RecursionError) as error:
        raise malformed(ascii(str(error)[:200])) from None


def parse_entries(fields: dict[str, msgspec.Raw]) -> dict[str, Entry]:
    try:
        return {name: _entry.decode(raw) for name, raw in fields.items()}
    except (ValueError, RecursionError) as error:
        raise malformed(ascii(str(error)[:200])) from None


def data_size(entries: Iterable[Entry]) -> int:
    """The bytes that entries cover, which must follow each other with no hole or overlap."""
    end = 0
    for entry in entries:
        start, stop = entry.data_offsets
        if not end == start <= stop:
            raise malformed("its entries overlap or leave a hole")
        end = stop
    return end


def malformed(reason: str) -> CorruptError:
    return CorruptError(f"the header is malformed ({reason}). Use another copy of the checkpoint.")
