"""Between a saved tree and DCP's flat keys, each of which is a path joined with dots."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from tensorkeep import dtypes
from tensorkeep.errors import MismatchError, quote
from tensorkeep.format.manifest import MAPPINGS, Tensor
from tensorkeep.integrations.dcp.saved import Saved

Path: TypeAlias = tuple[str | int, ...]

RAW = "dcp.raw"  # in a checkpoint's metadata: a JSON list of the keys whose bytes only a custom planner understands


def key_of(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


class _Entries(dict[str, Any]):
    """It lists the leaves. A target that has None for a container, or is not flattened, finds that too."""

    def __init__(self, containers: frozenset[str] = frozenset()) -> None:
        self._containers = containers

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._containers

    def __missing__(self, key: str) -> BytesStorageMetadata:
        if key not in self._containers:
            raise KeyError(key)
        return BytesStorageMetadata()


class Keys:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self.leaves: dict[str, Path] = {}
        self.nodes: dict[str, int] = {}  # of containers too
        self.filled: set[Path] = set()  # the containers that have a leaf in them
        for path, node, is_leaf in self._walk():
            key = key_of(path)
            if not is_leaf:
                self.nodes.setdefault(key, node)
                continue
            if self.leaves.setdefault(key, path) != path:
                raise MismatchError(f"two paths have the key {quote(key)} in DCP. Use tensorkeep.restore.")
            self.nodes[key] = node
            self.filled.update(path[:end] for end in range(1, len(path)))

    def tensor(self, node: int) -> Tensor | None:
        """To DCP, a NumPy array is a value like any other."""
        found = self._saved.tree.tensor(node)
        return found if found and found.framework != "numpy" else None

    def metadata(self, name: str) -> Metadata:
        """Each tensor is one chunk, since any box of it can be read by itself."""
        entries = _Entries(frozenset(self.nodes.keys() - self.leaves.keys()))
        for key in self.leaves:
            entries[key] = BytesStorageMetadata()
            if tensor := self.tensor(self.nodes[key]):
                view = self._saved.tree.view(tensor)
                if isinstance(dtype := getattr(torch, dtypes.lookup(view.dtype).name, None), torch.dtype):
                    chunk = ChunkStorageMetadata(torch.Size([0] * len(view.shape)), torch.Size(view.shape))
                    entries[key] = TensorStorageMetadata(TensorProperties(dtype), chunk.sizes, [chunk])
        return Metadata(entries, dict(self.leaves), {}, StorageMeta(checkpoint_id=name))

    def _walk(self) -> Iterator[tuple[Path, int, bool]]:
        tree = self._saved.tree
        pending: list[tuple[Path, int, tuple[int, ...]]] = [
            ((str(key),), node, (self._saved.root,)) for key, node in reversed(self._saved.top().items())
        ]
        while pending:
            path, node, above = pending.pop()
            self._saved.selection.spend(len(path))
            if node in self._saved.source.own_values.vacant:  # only other ranks saved a value there
                continue
            children: list[tuple[str | int, int]] | None = None
            if node not in above and (steps := tree.mapping(node)) is not None:
                children = [(str(key), step.child) for key, step in steps.items()]
            elif node not in above and self._is_opened_list(node):
                children = list(enumerate(step.child for step in tree.sequence(node) or ()))
            yield path, node, children is None
            pending += [((*path, step), child, (*above, node)) for step, child in reversed(children or ())]

    def _is_opened_list(self, node: int) -> bool:
        """DCP goes into a list only if there is a tensor or a dict in it."""
        tree = self._saved.tree
        pending, seen = [node] if tree.kind(node) == "list" else [], {node}
        while pending:
            for step in tree.sequence(pending.pop()) or ():
                self._saved.selection.spend()
                if self.tensor(step.child) or tree.kind(step.child) in MAPPINGS:
                    return True
                if tree.kind(step.child) == "list" and step.child not in seen:
                    seen.add(step.child)
                    pending.append(step.child)
        return False
