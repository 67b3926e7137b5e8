"""What a checkpoint holds, from its index alone."""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorkeep import dtypes
from tensorkeep.arrays.base import Array
from tensorkeep.errors import LimitError
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS, DRESSED, Composite, Manifest, Node, Tensor
from tensorkeep.memory import Bytes
from tensorkeep.tree import sharing, summary


class TensorInfo(NamedTuple):
    path: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    framework: str
    device: str
    tied_to: str | None  # its first path, if this is a later one
    stored_bytes: int | None  # if it is compressed, and has its bytes to itself

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class ValueInfo(NamedTuple):
    path: str
    type: str
    text: str


class _Located(Array):
    def fill(self, start: int, out: Bytes) -> None:
        raise AssertionError("only its place is asked for")


class Contents:
    def __init__(
        self, manifest: Manifest, nodes: Sequence[Node], root: int, packed: Mapping[int, int], lost: Container[int] = ()
    ) -> None:
        """`packed` has the sizes of the stored tensors, if they are compressed. Of `lost` ones, nothing is known."""
        self.manifest, self.nodes, self.root, self.lost = manifest, nodes, root, lost
        try:
            self.visits = list(paths.walk(nodes, root, repeat=True))
        except LimitError:  # then each shared container is listed once
            self.visits = list(paths.walk(nodes, root))
        self.tensors: list[TensorInfo] = []
        self.first_paths: dict[Hashable, str] = {}
        self._located: dict[str, _Located] = {}
        for name, index in paths.tensor_names(nodes, self.visits).items():
            node = nodes[index]
            assert type(node) is Tensor
            if node.stored in lost:
                continue
            view = manifest.view(node)
            dtype = dtypes.lookup(view.dtype)
            first = self.first_paths.setdefault(self.identity(index), name)
            nbytes, tied_to = math.prod(view.shape) * dtype.itemsize, None if first == name else first
            stored = packed.get(node.stored) if packed and nbytes == manifest.tensors[node.stored].nbytes else None
            self.tensors.append(
                TensorInfo(name, dtype.label, view.shape, nbytes, node.framework, node.device, tied_to, stored)
            )
            if tied_to is None:
                self._located[name] = _Located(node, dtype, view.shape, view.strides, node.stored, view.offset)
        self.distinct = [tensor for tensor in self.tensors if tensor.tied_to is None]

    def identity(self, index: int) -> Hashable:
        """Equal for tensors that are tied."""
        node = self.nodes[index]
        assert type(node) is Tensor
        view = self.manifest.view(node)
        return index if 0 in view.shape else (node.stored, view)

    def ties(self) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for tensor in self.tensors:
            if tensor.tied_to is not None:
                groups.setdefault(tensor.tied_to, [tensor.tied_to]).append(tensor.path)
        return list(groups.values())

    def overlaps(self) -> list[list[str]]:
        """Groups of tensors that share memory without being the same."""
        names = list(self._located)
        groups = sharing.groups(list(self._located.values()))
        return [[names[position] for position in group] for group in groups if len(group) > 1]

    def largest(self, count: int) -> list[TensorInfo]:
        return sorted(self.distinct, key=lambda tensor: -tensor.nbytes)[:count]

    def classes(self) -> list[str]:
        """What `allow=` must list for no object to arrive as an `Opaque`. A named tuple loads without."""
        found = (self.nodes[visit.node] for visit in self.visits)
        named = (node for node in found if type(node) is Composite and node.name and node.kind != "namedtuple")
        return sorted({summary.type_of(node) for node in named})

    def values(self) -> list[ValueInfo]:
        """All but tensors that plain containers lead to. An object is one value."""
        found, seen = [], set()
        pending: list[tuple[int, str | None]] = [(self.root, None)]
        while pending:
            index, path = pending.pop()
            node = self.nodes[index]
            if type(node) is Composite and node.kind in CONTAINERS and (node.args or node.items or node.keys):
                if index not in seen:
                    seen.add(index)
                    children = [(label, at) for label, at in paths.children(self.nodes, node) if label is not None]
                    pending += [(child, paths.join(path, label)) for label, child in reversed(children)]
            elif type(node) is not Tensor and getattr(node, "kind", "") not in DRESSED:
                text = summary.text_of(self.manifest, self.nodes, index)
                found.append(ValueInfo(path or "", summary.type_of(node), text))
        return found
