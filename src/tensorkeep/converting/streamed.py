"""A saved tensor as an array that a writer can draw on: cast on the way, and never held whole."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes, strides
from tensorkeep.arrays.base import Array
from tensorkeep.dtypes import DType
from tensorkeep.errors import naming
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.memory import Bytes
from tensorkeep.transfer import gather, reads
from tensorkeep.transfer.source import Source
from tensorkeep.transfer.writes import Content
from tensorkeep.tree import ranges


class Streamed(Array):
    """Its strides and its address are those that it has after the cast, so that views stay views."""

    def __init__(self, source: Source, node: Tensor, cast: DType | None = None) -> None:
        view = source.manifest.view(node)
        recorded = None if node.view else source.manifest.tensors[node.stored].strides
        saved = dtypes.lookup(view.dtype)
        steps, address = recorded or view.strides, view.offset
        space: Hashable = node.stored
        self.has_span = recorded is None
        if cast and strides.in_whole_elements((address, *map(abs, steps)), saved.itemsize):
            steps = tuple(step // saved.itemsize * cast.itemsize for step in steps)
            space, address = (space, saved), address // saved.itemsize * cast.itemsize
        elif cast:  # it can share with its ties only
            space, address, steps, self.has_span = (space, view), 0, strides.c_strides(view.shape, cast.itemsize), False
        super().__init__(msgspec.structs.replace(node, view=None), cast or saved, view.shape, steps, space, address)
        self._source = source
        self._view = view
        self._cast = cast
        self._extents = source.extents(node.stored)
        parts = [part for extent in self._extents for part in extent.parts()]
        # A chunk's worth of rows may draw on a whole chunk of every shard, so shards are read in larger blocks too.
        self._in_order = ranges.in_order(view) and len(parts) <= len(self._extents)
        self.any_thread = self._in_order and all(part.reader.parallel for part in parts)
        self._block: tuple[int, Bytes] | None = None

    def fill(self, start: int, out: Bytes) -> None:
        with naming(self._source.name):
            if not self._in_order:
                self._fill_from_blocks(start, out)
            elif self._cast:
                self._read(start // self._cast.itemsize, out.view(f"V{self._cast.itemsize}"))
            else:
                reads.execute(gather.gather_range(self._extents, self._view.offset + start, out), threads=1)

    def span(self, low: int, high: int) -> Content:
        if not self._cast:
            return self._other(View("uint8", (high - low,), (1,), low))
        before, after = dtypes.lookup(self._view.dtype).itemsize, self._cast.itemsize
        return self._other(View(self._view.dtype, ((high - low) // after,), (before,), low // after * before))

    def with_axes(self, axes: Sequence[int]) -> Content:
        """Its values with the axes in another order."""
        return self._other(ranges.with_axes(self._view, axes))

    def _other(self, view: View) -> "Streamed":
        return Streamed(self._source, msgspec.structs.replace(self.node, view=view), self._cast)

    def _read(self, first: int, out: NDArray[Any]) -> None:
        ranges.read_into(self._source, self.node.stored, self._view, first, out, self._cast)

    def _fill_from_blocks(self, start: int, out: Bytes) -> None:
        length, itemsize = ranges.block_length(self._view), self.dtype.itemsize
        length = length * dtypes.lookup(self._view.dtype).itemsize // max(itemsize, 1) if self._cast else length
        while len(out):
            first = start // itemsize // length * length
            if self._block is None or self._block[0] != first:
                self._block = None
                block = np.empty(min(length, math.prod(self.shape) - first), f"V{itemsize}")
                self._read(first, block)
                self._block = first, block.view(np.uint8)
            count = min(len(out), first * itemsize + len(self._block[1]) - start)
            out[:count] = self._block[1][start - first * itemsize :][:count]
            start, out = start + count, out[count:]
        if start == self.nbytes:
            self._block = None
