"""Reads any run of a saved tensor's elements, so that one larger than memory can pass by in blocks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes, strides
from tensorkeep.dtypes import DType
from tensorkeep.errors import LimitError
from tensorkeep.format.manifest import View
from tensorkeep.transfer.source import Source
from tensorkeep.tree.loading import Loading

_BLOCK_BYTES = 32 << 20
# Each block of a transposed view may draw on every chunk of its base, so there are to be few of them.
_SCATTERED_BLOCK_BYTES = 96 << 20
_SPARE_BYTES, _MOST_PASSES = 4 << 30, 64


def read_into(source: Source, stored: int, view: View, first: int, out: NDArray[Any], cast: DType | None) -> None:
    """Fill a flat array of raw elements with a view's, in C order from `first` on."""
    loading = Loading(source)
    if in_order(view):
        view = View(view.dtype, (math.prod(view.shape),), (dtypes.lookup(view.dtype).itemsize,), view.offset)
    for box in strides.boxes(view.shape, first, first + len(out)):
        part = view.part(box)
        count = math.prod(part.shape)
        loading.into(stored, part, out[:count].reshape(part.shape), cast)
        out = out[count:]
    loading.run()


def block_length(*views: View) -> int:
    """How many elements to read at once from each of these."""
    size = _BLOCK_BYTES if all(map(in_order, views)) else _SCATTERED_BLOCK_BYTES
    return max(1, size // max(1, *(dtypes.lookup(view.dtype).itemsize for view in views)))


def blocks(source: Source, stored: int, view: View, length: int) -> Iterator[NDArray[Any]]:
    """Raw elements in C order. Each block takes the place of the one before."""
    count, itemsize = math.prod(view.shape), dtypes.lookup(view.dtype).itemsize
    if count and itemsize:
        source.extents(stored)  # so that bytes that are not there claim no memory
        buffer = np.empty(min(count, length), f"V{itemsize}")
        for first in range(0, count, length):
            read_into(source, stored, view, first, block := buffer[: count - first], None)
            yield block


def as_stored(*views: View) -> tuple[list[View], int]:
    """Views of one shape, for a reader to whom the order is all one, turned so that the first is read front to back.

    An axis along which all of them only repeat is left out. The number says how often each element was there.
    """
    shape = views[0].shape
    kept = [axis for axis, length in enumerate(shape) if not length or any(view.strides[axis] for view in views)]
    order = sorted(kept, key=lambda axis: -abs(views[0].strides[axis]))
    repeats = math.prod(length for axis, length in enumerate(shape) if axis not in kept)
    return [with_axes(view, order) for view in views], repeats


def check_passes(sources: Sequence[Source], views: Iterable[View]) -> None:
    """Refuse to read views whose elements overlap so much that a small file would take days."""
    held = sum(stored.nbytes for source in sources for stored in source.manifest.tensors)
    wanted = sum(math.prod(view.shape) * dtypes.lookup(view.dtype).itemsize for view in views)
    if wanted > _SPARE_BYTES + _MOST_PASSES * held:
        raise LimitError(
            f"views that overlap have {wanted:,} bytes of elements in {held:,} bytes of memory, which is too many to "
            "go through. Take the other tensors with subtree= or only=; convert can write those to a file."
        )


def with_axes(view: View, axes: Sequence[int]) -> View:
    """The first element along any axis that is not named."""
    return View(view.dtype, tuple(view.shape[n] for n in axes), tuple(view.strides[n] for n in axes), view.offset)


def in_order(view: View) -> bool:
    return strides.is_c_order(view.shape, view.strides, dtypes.lookup(view.dtype).itemsize)
