"""What matching asks about the checkpoint's side, answered from its nodes without reading a tensor."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from tensorkeep import dtypes
from tensorkeep.errors import quote
from tensorkeep.format.header import digest
from tensorkeep.format.manifest import MAPPINGS, SEQUENCES, Blob, Composite, Scalar, Tensor, View, malformed
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder
from tensorkeep.tree.selection import Selection, Step


class SavedTree:
    def __init__(self, source: Source, selection: Selection, builder: Builder) -> None:
        self._source = source
        self._selection = selection
        self._nodes = selection.nodes
        self._builder = builder

    def peek(self, node: int) -> Any:
        """A small value that matching depends on, such as a key."""
        return self._builder.build([node])[0]

    def mapping(self, node: int) -> dict[Any, Step] | None:
        """A mapping's children by their true keys. None for any other node."""
        if self.kind(node) not in MAPPINGS:
            return None
        steps = self._selection.steps(node) or []
        keys = [self.peek(step.key[0]) if isinstance(step.key, tuple) else step.key for step in steps]
        try:
            return dict(zip(keys, steps, strict=True))
        except TypeError:
            raise malformed("a key cannot be hashed") from None

    def sequence(self, node: int) -> list[Step] | None:
        return self._selection.steps(node) if self.kind(node) in SEQUENCES else None

    def kind(self, node: int) -> str | None:
        found = self._nodes[node]
        return found.kind if type(found) is Composite else None

    def tensor(self, node: int) -> Tensor | None:
        """The plain tensor that a node is, apart from any Python attributes."""
        found = self._nodes[self.undressed(node)]
        return found if type(found) is Tensor else None

    def undressed(self, node: int) -> int:
        found = self._nodes[node]
        return found.args[0] if type(found) is Composite and found.kind == "attributes" and found.args else node

    def view(self, tensor: Tensor) -> View:
        return self._source.manifest.view(tensor)

    def check_present(self, node: int) -> None:
        """A tensor that was lost with its file may have a stand-in, whose shape says nothing."""
        if tensor := self.tensor(node):
            self._source.extents(tensor.stored)

    def identity(self, node: int | None) -> Hashable:
        """Equal for tied tensors, whichever of their paths they are found under. None for other nodes."""
        tensor = None if node is None else self.tensor(node)
        return (tensor.stored, tensor.view) if tensor else None

    def fingerprint(self, node: int) -> bytes | None:
        """What `Content.digest` gives for a tensor's values, if its checksums tell."""
        found = self._nodes[node]
        if not isinstance(found, (Tensor, Blob)) or getattr(found, "view", None):
            return None
        extents = self._source.extents(found.stored)
        return digest(memoryview(extents[0].digests)) if len(extents) == 1 and extents[0].digests else None

    @cached_property
    def tensors_by_path(self) -> dict[str, int]:
        leaves = self._selection.leaves(self._selection.root, None)
        return {leaf.path: leaf.node for leaf in leaves if self.tensor(leaf.node)}

    def attribute(self, node: int, name: str) -> Any:
        found = self._nodes[node]
        attributes = self.mapping(found.state) if type(found) is Composite and found.state is not None else None
        return self.peek(attributes[name].child) if attributes and name in attributes else None

    def may_be_equal(self, first: int, second: int) -> bool:
        """False if two nodes are known to hold different values."""
        seen, pending = set(), [(first, second)]
        while pending:
            pair = pending.pop()
            if pair[0] == pair[1] or pair in seen:
                continue
            seen.add(pair)
            self._selection.spend()
            one, other = (self._nodes[index] for index in pair)
            if type(one) is Composite and type(other) is Composite:
                parts = one.args + one.held(), other.args + other.held()
                if (one.kind, one.name, len(parts[0])) != (other.kind, other.name, len(parts[1])):
                    return False
                pending += zip(*parts, strict=True)
            elif type(one) is type(other) and isinstance(one, (Tensor, Blob)):
                if len({*map(self.fingerprint, pair)} - {None}) > 1:
                    return False
            elif type(one) is not type(other) or one != other:
                return False
        return True

    def describe(self, node: int) -> str:
        found = self._nodes[node]
        if tensor := self.tensor(node):
            view = self.view(tensor)
            words = f"the words of {quote(tensor.prng)} keys, " if tensor.prng else ""
            return f"{words}{dtypes.lookup(view.dtype).label} {view.shape}"
        if type(found) is Composite and found.name:
            return f"an object ({quote(found.name.replace(':', '.'))})"
        return f"a {quote(found.kind if isinstance(found, (Composite, Blob, Scalar)) else type(found).__name__)}"
