"""The tensors of an open checkpoint: each a `Lazy` that reads only the chunks it is asked for."""

from typing import Any

import msgspec
import numpy as np

from tensorkeep import arrays, dtypes, memory, strides
from tensorkeep.arrays.base import Array
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.errors import naming
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.memory import Bytes
from tensorkeep.strides import Shape
from tensorkeep.transfer import gather, reads
from tensorkeep.transfer.source import Source
from tensorkeep.transfer.writes import Content
from tensorkeep.tree.loading import Loading, Want, check_dtype


class Opened:
    """A source whose tensors are handed out as `Lazy`, one for each node."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lazies: dict[int, StoredLazy] = {}
        # Each optimizer's state dict with its slots' shapes and parameters, for a save to record again.
        self.optimizers: list[tuple[Any, list[tuple[Shape, StoredLazy | None]]]] = []

    @property
    def source(self) -> Source:
        if self._source.closed:
            raise ValueError(f"{self._source.name} has been closed: read its tensors inside the `with` block")
        return self._source

    def lazy(self, index: int) -> "StoredLazy":
        if index not in self._lazies:
            node = self._source.manifest.nodes[index]
            assert type(node) is Tensor
            self._lazies[index] = StoredLazy(self, node, self._source.manifest.view(node))
        return self._lazies[index]


class StoredLazy(Lazy):
    def __init__(self, opened: Opened, node: Tensor, view: View) -> None:
        self._shape, self._dtype, self._make = view.shape, dtypes.lookup(view.dtype), self._read
        self._opened = opened
        self._node = node
        self._view = view

    def __getitem__(self, index: Any) -> Any:
        """Integers, slices, None and `...` read only what they select. Any other index reads it all."""
        parts = index if type(index) is tuple else (index,)
        if self._node.prng:  # its axes are those of the keys, without that of their words
            return self.read()[index]
        if not all(map(_is_basic, parts)):
            return self._pick(index)
        # NumPy works out the geometry, on an array that is never read. It lies away from NULL.
        view, itemsize = self._view, self._dtype.itemsize
        low, high = strides.reach(view.shape, view.strides, itemsize)
        shadow = strides.elements(memory.at(memory.BLOCK, high - low, None), -low, view.shape, view.strides, itemsize)
        has_ellipsis = any(part is ... for part in parts)
        chosen = shadow[parts if has_ellipsis else (*parts, ...)]
        offset = view.offset + memory.address(chosen) - memory.address(shadow)
        value = self._read(View(view.dtype, chosen.shape, chosen.strides, offset if chosen.size else 0))
        return value[()] if isinstance(value, np.ndarray) and not value.ndim and not has_ellipsis else value

    def _pick(self, index: Any) -> Any:
        """With NumPy's rules for arrays as indices, which are not torch's."""
        source, adapter = self._opened.source, arrays.adapter(self._node.framework)
        if adapter.name == "numpy":
            return self.read()[index]
        with naming(source.name):
            check_dtype(source.extents(self._node.stored), adapter, self._dtype)
            chosen = np.asarray(_gather_whole(source, self._node, self._view)[index])
        block = adapter.empty(self._dtype, chosen.shape)
        block.data[:] = np.ascontiguousarray(chosen).reshape(-1).view(np.uint8)
        return adapter.dress(block.owner, self._part_node())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self._node.framework != "jax":
            return super().__array__(dtype, copy)
        return np.asarray(self._read(framework="numpy"), dtype)  # JAX gives NumPy no keys, and refuses 64 bits

    def _part_node(self) -> Tensor:
        node = self._node
        return Tensor(node.stored, node.framework, big_endian=node.big_endian, weak_type=node.weak_type)

    def _read(self, part: View | None = None, framework: str | None = None) -> Any:
        source = self._opened.source
        with naming(source.name):
            loading, want = Loading(source), Want(arrays.adapter(framework or self._node.framework))
            if part is None:
                loading.tensor(0, self._node, want)
            else:
                loading.copy(0, self._part_node(), part, want)
            return loading.run()[0]

    def _describe(self) -> Array:
        return _StoredArray(self._opened, self._node, self._view)


class _StoredArray(Array):
    """Streams from one checkpoint into another, with its ties and strides, and needs no framework."""

    def __init__(self, opened: Opened, node: Tensor, view: View) -> None:
        source = opened.source
        recorded = source.manifest.tensors[node.stored].strides
        steps = recorded or view.strides
        self.has_span = recorded is None
        template = msgspec.structs.replace(node, view=None)
        super().__init__(template, dtypes.lookup(view.dtype), view.shape, steps, (source, node.stored), view.offset)
        self._opened = opened
        self._view = view
        self._in_order = strides.is_c_order(view.shape, view.strides, self.dtype.itemsize)
        self._gathered: Bytes | None = None
        self.any_thread = self._in_order and source.reader.parallel

    def fill(self, start: int, out: Bytes) -> None:
        source = self._opened.source
        with naming(source.name):
            if self._in_order:
                extents = source.extents(self.node.stored)
                reads.execute(gather.gather_range(extents, self._view.offset + start, out), threads=1)
                return
            # Each chunk of a transposed view draws on every chunk of its base, so it is read once, whole.
            if self._gathered is None:
                self._gathered = _gather_whole(source, self.node, self._view).reshape(-1).view(np.uint8)
        out[:] = self._gathered[start : start + len(out)]
        if start + len(out) == self.nbytes:
            self.let_go()

    def let_go(self) -> None:
        self._gathered = None

    def span(self, low: int, high: int) -> Content:
        return _StoredArray(self._opened, self.node, View("uint8", (high - low,), (1,), low))


def _gather_whole(source: Source, node: Tensor, view: View) -> Any:
    whole = np.empty(view.shape, f"V{dtypes.lookup(view.dtype).itemsize}")
    loading = Loading(source)
    loading.into(node.stored, view, whole, None)
    loading.run()
    return whole


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
