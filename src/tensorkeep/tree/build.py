"""Builds values from checked nodes. Outside the closed table, only what the caller permits is called."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tensorkeep import arrays, dtypes, memory
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.dtypes import DType
from tensorkeep.errors import (
    FormatError,
    MismatchError,
    TensorkeepError,
    UnsupportedError,
    place,
    printable,
    quote,
    warn,
)
from tensorkeep.format import paths, scalars
from tensorkeep.format.forms import Form, Kind, UnavailableError
from tensorkeep.format.manifest import CONTAINERS, PER_RANK, Blob, Composite, Node, Scalar, Tensor, malformed
from tensorkeep.format.schedule import Schedule, schedule
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Source
from tensorkeep.tree import python_kinds, table
from tensorkeep.tree.loading import Loading, Want
from tensorkeep.tree.opaque import Opaque
from tensorkeep.tree.permit import REFUSED, Permit
from tensorkeep.tree.stored import Opened

_MOST_LISTED = 50
# `dtype=` and `framework=` reach through these. Inside anything else, a tensor belongs to its object.
_TRANSPARENT = CONTAINERS | {
    "attributes",
    "torch.sparse_coo",
    "torch.sparse_compressed",
    "torch.nested",
    "torch.jagged",
}


@dataclass(frozen=True)
class Options:
    permit: Permit = field(default_factory=Permit)
    framework: str | None = None
    dtype: DType | None = None
    device: Any = None
    mmap: bool = False
    verify: bool | None = None
    meter: Meter | None = None
    pinned: bool = False
    opened: Opened | None = None  # to give its tensors as `Lazy`, and read none


class Builder:
    """Builds each node of a tree at most once, however many calls ask for it."""

    def __init__(self, source: Source, nodes: Sequence[Node], root: int, options: Options) -> None:
        self._source = source
        self._nodes = nodes
        self._root = root
        self._options = options
        self.values: dict[int, Any] = {}
        self._kinds: dict[int, Kind] = {}  # of the composite nodes that were really built
        self._refused: dict[str, None] = {}
        self._unavailable: dict[str, None] = {}

    def build(self, roots: Sequence[int], wants: Mapping[int, Want] | None = None) -> list[Any]:
        """The values of `roots`. `wants` overrides the options for single tensors."""
        plan = schedule(self._nodes, roots)
        steps = [step for step in plan.steps if step[0] not in self.values]
        with memory.collector_paused():
            self._build_leaves(plan, wants or {})
        for index, fill in steps:
            node = self._nodes[index]
            assert type(node) is Composite
            try:
                (self._fill if fill else self._make)(index, node)
            except (TensorkeepError, MemoryError):
                raise
            except Exception as error:
                raise self._failure(index, node, error) from error
        return [self.values[root] for root in roots]

    def opaque_names(self, root: int) -> list[str]:
        """What was not built under a node."""
        values = (self.values[index] for index, _ in schedule(self._nodes, [root]).steps)
        return list({value.type_name: None for value in values if type(value) is Opaque})

    def warn_of_opaque(self) -> None:
        sentences = []
        if self._refused:
            sentences.append(f"If you trust them, load with allow=[{_listed(self._refused)}].")
        if self._unavailable:
            sentences.append(f"These need a framework, a device or an allowed class: {_listed(self._unavailable)}.")
        if sentences:
            lead = f"{printable(self._source.name)}: some objects were not built, and arrive as tensorkeep.Opaque."
            warn(" ".join([lead, *sentences]))

    def _build_leaves(self, plan: Schedule, wants: Mapping[int, Want]) -> None:
        options = self._options
        loading = Loading(self._source, verify=options.verify, mmap=options.mmap, pinned=options.pinned)
        inside = inside_objects(self._nodes, plan) if options.dtype or options.framework else set()
        leaves = [(index, self._nodes[index]) for index in plan.leaves if index not in self.values]
        users = Counter([node.stored for _, node in leaves if type(node) is Tensor])
        for index, node in leaves:
            if type(node) is Blob:
                loading.blob(index, node)
            elif type(node) is not Tensor:
                self.values[index] = scalars.decode(node) if type(node) is Scalar else node
            elif options.opened:
                self.values[index] = options.opened.lazy(index)
            else:
                add = loading.lone_tensor if users[node.stored] == 1 else loading.tensor
                add(index, node, wants.get(index) or self._want(node, inside=index in inside))
        self.values.update(loading.run(options.meter))

    def _want(self, node: Tensor, *, inside: bool) -> Want:
        options, framework = self._options, node.framework
        if not (options.framework or options.dtype or options.device):
            return _as_saved(framework)
        view = self._source.manifest.view(node)
        saved = dtypes.lookup(view.dtype)
        if options.framework == "numpy" or (
            options.framework and not inside and arrays.adapter(options.framework).supports(saved)
        ):
            framework = options.framework
        elif options.framework == "torch" and framework == "jax" and not inside:
            framework = "numpy"  # which has every dtype of JAX's, and is always installed
        cast = options.dtype if saved.is_wide_float and view.shape and not inside and saved != options.dtype else None
        owner = "jax" if arrays.is_jax_device(options.device) else "torch"
        return Want(arrays.adapter(framework), cast, options.device if framework == owner else None)

    def _make(self, index: int, node: Composite) -> None:
        args = [self.values[arg] for arg in node.args]
        try:
            kind, named = self._kind(node, args)
            if not kind.accepts(named + args):
                if any(isinstance(arg, (Opaque, Lazy)) for arg in args):
                    raise UnavailableError
                raise ValueError("its arguments are of the wrong types")
            self.values[index] = kind.make(*named, *args)
            self._kinds[index] = kind
        except UnavailableError:
            opaque = self.values[index] = Opaque(Form(node.kind, args, name=node.name))
            if opaque.type_name not in self._refused:
                self._unavailable[opaque.type_name] = None

    def _kind(self, node: Composite, args: list[Any]) -> tuple[Kind, list[Any]]:
        """A node's row of the table, and the class or function that it names, if it does."""
        if (node.kind in table.NAMED) != bool(node.name):
            raise malformed(f"a node of kind {quote(node.kind)} has a name, or lacks one")
        if node.kind == PER_RANK:
            raise MismatchError(
                f"{place(str(args[0]) if args else '')} has a value for each of {self._source.ranks} ranks, and the "
                "group has another size. Leave it out with skip= or only=, or load without group= to get a list."
            )
        named = [self._resolve(node, args)] if node.name else []
        if self._options.framework == "numpy" and table.framework_of(node.kind) not in (None, "numpy"):
            if node.kind == "torch.Size":
                return Kind(tuple, (tuple,)), []
            raise UnavailableError
        if node.kind == "attributes":
            return Kind(lambda tensor: tensor, (object,), self._set_tensor_attributes), []
        try:
            kind = table.lookup(node.kind)
        except UnsupportedError:
            if not self._options.opened:
                raise
            raise UnavailableError from None  # an index can be read without the framework
        if kind is None:
            raise FormatError(f"this release does not know the kind {quote(node.kind)}: upgrade tensorkeep.")
        return kind, named

    def _resolve(self, node: Composite, args: list[Any]) -> Any:
        if node.kind == "namedtuple":
            fields = tuple(args[: len(args) // 2])
            if len(args) % 2 or not all(type(name) is str for name in fields):
                raise ValueError("its fields are not names")
            try:
                cls = self._options.permit.resolve(node.name)
            except UnsupportedError:
                cls = REFUSED
            # A class whose fields have changed would put the values under the wrong names.
            return cls if getattr(cls, "_fields", None) == fields else python_kinds.stand_in(node.name, fields)
        named = self._options.permit.resolve(node.name)
        if named is REFUSED:
            self._refused[node.name.replace(":", ".")] = None
            raise UnavailableError
        return named

    def _fill(self, index: int, node: Composite) -> None:
        value, get = self.values[index], self.values.__getitem__
        args, items, keys, values = (list(map(get, part)) for part in (node.args, node.items, node.keys, node.values))
        form = Form(node.kind, args, items, keys, values, None if node.state is None else get(node.state), node.name)
        kind = self._kinds.get(index)
        if kind is None:
            value._form = form
            value._contents = python_kinds.pairs(form) if form.keys else list(form.items) or None
        elif kind.fill:
            kind.fill(value, form)
        else:
            raise ValueError("it cannot hold anything")

    def _set_tensor_attributes(self, tensor: Any, form: Form) -> None:
        if isinstance(tensor, Lazy):
            tensor._attributes = form.state
        elif arrays.owner_of(tensor) and hasattr(tensor, "is_leaf"):  # a NumPy array has no place for them
            python_kinds.set_attributes(tensor, form)

    def _failure(self, index: int, node: Composite, error: Exception) -> TensorkeepError:
        where = place(paths.path_of(self._nodes, self._root, index))
        if node.name and node.kind != "namedtuple" and node.name.replace(":", ".") not in self._refused:
            hint = f" Its parts may need allow=[{_listed(self._refused)}] too." if self._refused else ""
            return UnsupportedError(
                f"{quote(node.name.replace(':', '.'))} raised {type(error).__name__} while {where} was being built."
                f"{hint} Without allow= or trust=, it loads as an Opaque whose fields and tensors can be read."
            )
        if self._options.framework and isinstance(error, TypeError) and (node.keys or "set" in node.kind):
            return UnsupportedError(f"{where} has keys that cannot be hashed with this framework=.")
        return malformed(f"{where} is not a valid {quote(node.kind)}")


def inside_objects(nodes: Sequence[Node], plan: Schedule) -> set[int]:
    """The nodes that belong to an object, and that `dtype=` and `framework=` therefore leave alone."""
    composites = (node for index, fill in plan.steps if not fill and type(node := nodes[index]) is Composite)
    parts: list[int] = []
    for node in composites:
        if node.kind not in _TRANSPARENT:
            parts += node.args + node.held()
        elif node.state is not None:
            parts.append(node.state)
    inside, pending = set(), parts
    while pending:
        if (index := pending.pop()) not in inside:
            inside.add(index)
            if type(child := nodes[index]) is Composite:
                pending += child.args + child.held()
    return inside


@cache
def _as_saved(framework: str) -> Want:
    return Want(arrays.adapter(framework))


def _listed(names: Iterable[str]) -> str:
    shown = [quote(name) for name in names]
    return ", ".join(shown[:_MOST_LISTED] + (["..."] if len(shown) > _MOST_LISTED else []))
