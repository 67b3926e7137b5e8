"""Makes a source of what a parser found: plain Python containers and values, with `Located` for what stays on disk."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from msgspec.structs import replace

from tensorkeep import dtypes
from tensorkeep.errors import CorruptError, FormatError, place, quote
from tensorkeep.format import limits, paths, scalars
from tensorkeep.format.check import check
from tensorkeep.format.forms import Form
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.format.manifest import Blob, Composite, Manifest, Node, Piece, Stored, Tensor, View
from tensorkeep.format.schedule import too_deep
from tensorkeep.stores.base import Reader
from tensorkeep.strides import Shape
from tensorkeep.transfer.source import Extent, Source


@dataclass(slots=True)
class Located:
    """A tensor, or with `blob` a large value of that kind. `locate` is given its path, for messages."""

    dtype: str
    shape: Shape
    locate: Callable[[str], list[Extent]]
    framework: str = "numpy"
    view: View | None = None
    big_endian: bool = False
    prng: str = ""
    blob: str = ""


class Grafted(NamedTuple):
    """A node that is in the table already."""

    node: int


class Assembled(Source):
    """`plant` completes it."""

    has_checksums = False

    def __init__(self, format: str, name: str, reader: Reader, end: int) -> None:
        super().__init__(name, reader, end)
        self.format = format
        self.metadata = {}
        self.manifest = Manifest(0, [], [])
        self.held = ExitStack()  # closed with it
        self._locators: list[Callable[[], list[Extent]]] = []

    def extents(self, stored: int) -> list[Extent]:
        return self._locators[stored]()

    def close(self) -> None:
        with self.held:
            super().close()

    def graft(self, manifest: Manifest, extents: Callable[[int], list[Extent]]) -> int:
        """Take in another table, and return how far its nodes have moved."""
        nodes, tensors = self.manifest.nodes, self.manifest.tensors
        shift = len(nodes)
        nodes += [_moved(node, shift, len(tensors)) for node in manifest.nodes]
        tensors += manifest.tensors
        self._locators += [partial(extents, stored) for stored in range(len(manifest.tensors))]
        return shift

    def plant(self, tree: Any) -> "Assembled":
        nodes = self.manifest.nodes
        pending: list[tuple[int, Any, str | None, int]] = []

        def add(value: Any, path: str | None, depth: int) -> int:
            if type(value) is Grafted:
                return value.node
            if type(value) in (dict, list, tuple, Form):
                pending.append((len(nodes), value, path, depth + 1))
                nodes.append(None)
            else:
                nodes.append(self._leaf(value, path or ""))
            return len(nodes) - 1

        self.manifest.root = add(tree, None, 0)
        while pending:
            index, value, path, depth = pending.pop()
            if depth > limits.NESTING:
                raise too_deep()
            form = _form(value)
            keys = tuple(add(key, path, depth) for key in form.keys)
            labels = [paths.key_label(nodes, key, at) for at, key in enumerate(keys)]
            args, items, values = (
                tuple(add(child, paths.join(path, str(label)), depth) for label, child in children)
                for children in (enumerate(form.args), enumerate(form.items), zip(labels, form.values, strict=True))
            )
            nodes[index] = Composite(form.kind, args, items, keys, values)
        check(self.manifest)
        return self

    def _leaf(self, value: Any, path: str) -> Node:
        if type(value) is Located:
            stored = len(self._locators)
            self.manifest.tensors.append(Stored(value.dtype, value.shape, [Piece(path)]))
            self._locators.append(partial(value.locate, path))
            if value.blob:
                return Blob(value.blob, stored)
            return Tensor(stored, value.framework, value.view, big_endian=value.big_endian, prng=value.prng)
        if value is None or type(value) is bool:
            return value
        if (type(value) is int and abs(value) <= scalars.JSON_INT) or (type(value) is str and paths.is_utf8(value)):
            return value
        return scalars.encode(value)


def run_of(reader: Reader, offset: int, size: int) -> Callable[[str], list[Extent]]:
    """Locates one run of bytes that has no checksum."""
    return lambda path: [Extent(path, reader, offset, size, CHUNK_BYTES, None).check_present()]


def numpy_scalar(dtype: dtypes.DType, data: bytes) -> Form:
    found = dtypes.to_numpy(dtype)
    if found is None:
        raise FormatError(f"a scalar has the dtype {quote(dtype.name)}, which the installed NumPy lacks.")
    return Form("numpy.scalar", (Form("numpy.dtype", (json.dumps(dtypes.describe(found)),)), data))


def nest(leaves: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, Any]:
    """Dicts within dicts, from each leaf's keys. No leaf is replaced or entered."""
    root: dict[Any, Any] = {}
    branches = {id(root)}
    for keys, leaf in leaves:
        if len(keys) > limits.NESTING:
            raise too_deep()
        branch = root
        for key in keys[:-1]:
            if key not in branch:
                branches.add(id(branch.setdefault(key, {})))
            branch = branch[key]
            if id(branch) not in branches:
                break
        if not keys or id(branch) not in branches or keys[-1] in branch:
            raise CorruptError(
                f"two values claim {place('/'.join(map(str, keys)))}. Use another copy of the checkpoint."
            )
        branch[keys[-1]] = leaf
    return root


def with_lists(root: dict[Any, Any], *, close_gaps: bool) -> Any:
    """Turn each dict whose keys are integers into a list, in their order. One with gaps may stay a dict."""
    top = {"": root}
    places: list[tuple[Any, Any]] = [(top, "")]
    for parent, key in places:
        places += [(parent[key], inner) for inner, value in parent[key].items() if type(value) is dict]
    for parent, key in reversed(places):
        branch = parent[key]
        if branch and all(type(position) is int and (close_gaps or position < len(branch)) for position in branch):
            parent[key] = [branch[position] for position in sorted(branch)]
    return top[""]


def if_installed(framework: str) -> str:
    """The framework that a format's own library returns, or else NumPy."""
    try:
        return framework if find_spec(framework) else "numpy"
    except ImportError:  # from an import hook that bars it
        return "numpy"


def _form(value: Any) -> Form:
    if type(value) is dict:
        return Form("dict", keys=list(value), values=list(value.values()))
    if type(value) is list:
        return Form("list", items=value)
    return value if type(value) is Form else Form("tuple", value)


def _moved(node: Node, nodes: int, tensors: int) -> Node:
    if isinstance(node, (Tensor, Blob)):
        return replace(node, stored=node.stored + tensors)
    if type(node) is not Composite:
        return node
    parts = {part: tuple(at + nodes for at in getattr(node, part)) for part in ("args", "items", "keys", "values")}
    return replace(node, state=None if node.state is None else node.state + nodes, **parts)
