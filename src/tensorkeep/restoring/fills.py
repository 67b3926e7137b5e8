"""The target's tensors that are read in place, so that a restore needs no second copy of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorkeep import arrays, dtypes, memory, strides
from tensorkeep.arrays import torch_modules
from tensorkeep.arrays.base import Adapter, Array, HostArray
from tensorkeep.arrays.scattered import Scattered
from tensorkeep.dtypes import DType
from tensorkeep.errors import MismatchError, place
from tensorkeep.format import paths
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.restoring.report import Report
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Source
from tensorkeep.tree import sharing
from tensorkeep.tree.loading import Loading, Want
from tensorkeep.tree.uploads import Upload


class Fill(NamedTuple):
    path: str
    tensor: Any
    adapter: Adapter
    array: Array
    node: Tensor
    cast: DType | None


class Remake(NamedTuple):
    """An immutable array, whose replacement is read in the same transfer."""

    path: str
    node: Tensor
    want: Want
    deliver: Callable[[Any], None]


class Fills:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._fills: list[Fill] = []
        self._remakes: list[Remake] = []
        self._aliases: list[Any] = []  # ties of tensors that are filled under another path
        self.modules: dict[str | None, Any] = {}  # by path

    def add(self, fill: Fill) -> None:
        self._source.extents(fill.node.stored)  # so that a file that is cut short changes nothing
        self._fills.append(fill)

    def add_boxes(self, path: str, target: Any, shared: Scattered, node: Tensor, cast: DType | None) -> None:
        """Each box that this rank holds gets its part of the saved tensor, and no other part is read."""
        whole = self._source.manifest.view(node)
        for _, region, tensor, array in shared.held:
            view = region.of(whole) if array.nbytes else View(whole.dtype, array.shape, array.strides)
            part = msgspec.structs.replace(node, view=view)
            self.add(Fill(path, tensor, arrays.adapter(array.node.framework), array, part, cast))
        self._aliases.append(target)

    def remake(self, remake: Remake) -> None:
        self._source.extents(remake.node.stored)
        self._remakes.append(remake)

    def drop_conflicts(self, report: Report) -> None:
        """Memory that several paths share must get one value from them all."""
        kept: list[Fill] = []
        for group in sharing.groups([fill.array for fill in self._fills]):
            fills = [self._fills[position] for position in group]
            if not self._saved_alike(fills) and not self._agree(fills):
                others = ", ".join(place(fill.path) for fill in fills[1:]) or "itself"
                report.differ(
                    fills[0].path, f"is tied to {others} in the target, but has other values in the checkpoint"
                )
                continue
            distinct = {fill.array.geometry: fill for fill in reversed(fills)}
            kept += distinct.values()
            self._aliases += [fill.tensor for fill in fills]
        self._fills = kept

    def overflows(self) -> dict[str, str]:
        """The dtype that each path's cast would overflow. It tries each, into one element of scratch memory."""
        found = {}
        casts = [(fill.path, fill.node, fill.cast) for fill in self._fills]
        for path, node, cast in casts + [(one.path, one.node, one.want.cast) for one in self._remakes]:
            if cast:
                shape, size = self._source.manifest.view(node).shape, cast.itemsize
                scratch = strides.elements(np.empty(size, np.uint8), 0, shape, (0,) * len(shape), size)
                try:
                    self._read(node, cast, scratch)
                except MismatchError:
                    found[path] = cast.name
        return found

    def drop_overflows(self, overflows: dict[str, str], report: Report) -> None:
        """With all its boxes, so that no tensor is restored in part."""
        paths_here = {fill.path for fill in self._fills} | {one.path for one in self._remakes}
        for path in filter(paths_here.__contains__, overflows):
            report.differ(path, f"holds a value that overflows {overflows[path]}")
        self._fills = [fill for fill in self._fills if fill.path not in overflows]
        self._remakes = [one for one in self._remakes if one.path not in overflows]

    def run(self, meter: Meter | None, *, pinned: bool) -> None:
        aliases = self._aliases + [t for module in self.modules.values() for _, t in torch_modules.own_tensors(module)]
        if bare := [fill for fill in self._fills if fill.array.node.device == "meta"]:
            bare[0].adapter.give_memory([fill.tensor for fill in bare], aliases)
        loading, staged = Loading(self._source, pinned=pinned), {}
        for key, (_, tensor, adapter, _, node, cast) in enumerate(self._fills):
            array, view = adapter.target(tensor), self._source.manifest.view(node)
            if isinstance(array, HostArray) and not array.node.big_endian:
                adapter.mark_written(tensor)
                loading.into(node.stored, view, array.elements(), cast)
            elif adapter.name == "torch":
                loading.onto(Upload(node.stored, view, cast, adapter, tensor))
            else:
                loading.copy(key, Tensor(node.stored, adapter.name), view, Want(adapter, cast))
                staged[key] = (tensor, adapter)
        remakes = dict(enumerate(self._remakes, len(self._fills)))
        for key, remake in remakes.items():
            loading.copy(key, remake.node, self._source.manifest.view(remake.node), remake.want)
        values = loading.run(meter)
        for key, remake in remakes.items():
            remake.deliver(values.pop(key))
        for key, (tensor, adapter) in staged.items():
            adapter.assign(tensor, values.pop(key))

    def left_on_meta(self) -> list[str]:
        modules = self.modules.items()
        return [
            paths.join(path, key) for path, one in modules for key, t in torch_modules.own_tensors(one) if t.is_meta
        ]

    def _read(self, node: Tensor, cast: DType | None, into: Any) -> None:
        loading = Loading(self._source)
        loading.into(node.stored, self._source.manifest.view(node), into, cast)
        loading.run()

    def _saved_alike(self, fills: list[Fill]) -> bool:
        """Whether they overlap in the checkpoint just as they do in the target."""
        first = fills[0]
        if all(
            _source_and_target(fill) == _source_and_target(first) for fill in fills[1:]
        ) and not strides.may_overlap_itself(first.array.shape, first.array.strides, first.array.dtype.itemsize):
            return True
        manifest = self._source.manifest
        views = [manifest.view(fill.node) for fill in fills]
        if any(fill.node.stored != first.node.stored or fill.cast != first.cast for fill in fills):
            return False
        scale = first.array.dtype.itemsize / dtypes.lookup(views[0].dtype).itemsize

        def layout(fill: Fill, view: View) -> bool:
            steps = manifest.tensors[fill.node.stored].strides or view.strides
            shift = (view.offset - views[0].offset) * scale == fill.array.address - first.array.address
            axes = zip(view.shape, steps, fill.array.strides, strict=True)
            return shift and all(length == 1 or saved * scale == live for length, saved, live in axes)

        return all(map(layout, fills, views))

    def _agree(self, fills: list[Fill]) -> bool:
        """Lay their values over each other in scratch memory, and see whether each is still whole."""
        low, high = min(fill.array.bounds()[0] for fill in fills), max(fill.array.bounds()[1] for fill in fills)
        scratch = np.empty(high - low, np.uint8)
        written = []
        for fill in fills:
            array = fill.array
            values = np.empty(array.shape, f"V{array.dtype.itemsize}")
            self._read(fill.node, fill.cast, values)
            laid = _host(array, array.strides, memory.address(scratch) + array.address - low, scratch)
            laid.elements()[...] = values
            written.append((laid, _host(array, values.strides, memory.address(values), values).digest()))
        return all(laid.digest() == digest for laid, digest in written)


def _source_and_target(fill: Fill) -> object:
    return fill.node.stored, fill.node.view, fill.cast, fill.array.geometry


def _host(like: Array, steps: strides.Shape, address: int, owner: object) -> HostArray:
    return HostArray(Tensor(0, "numpy"), like.dtype, like.shape, steps, address, owner)
