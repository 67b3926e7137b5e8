"""Turns a state into a manifest and the contents of its stored tensors, without copying any of them.

The result depends on the state's values alone: immutable ones share a node by type and bits, and
only mutable ones by identity.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensorkeep import arrays, memory, trampoline
from tensorkeep.arrays import jax_trees, scattered, torch_modules
from tensorkeep.arrays.base import Adapter, Array, UnstorableError
from tensorkeep.errors import UnsupportedError, place, printable
from tensorkeep.format import limits, paths, scalars
from tensorkeep.format.check import check
from tensorkeep.format.forms import Form
from tensorkeep.format.manifest import (
    CONTAINERS,
    PER_RANK,
    Composite,
    Manifest,
    Node,
    Optimizer,
    Slot,
)
from tensorkeep.format.schedule import CircularError, too_deep
from tensorkeep.per_rank import PerRank
from tensorkeep.transfer.ferry import Ferries
from tensorkeep.tree import blobs, python_kinds, stateful, table
from tensorkeep.tree.encoded import Encoded, Large, with_contents
from tensorkeep.tree.set_order import SETS, SetOrder
from tensorkeep.tree.stored import StoredLazy

_MOST_LISTED = 20
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IN_PROGRESS = -1


class RankState(NamedTuple):
    """One rank's state in a distributed save."""

    common: Encoded  # the content of a tensor that ranks share is a `Scattered`
    own: Encoded  # a dict of its `PerRank` values
    broadcast: list[int]  # the stored tensors of `common` whose first rank's values count, whatever the others have


def encode(state: Any, *, as_objects: bool = False, pinned: bool = False) -> Encoded:
    """With `as_objects`, a stateful object is stored itself, as pickle would, and not as its state dict."""
    return _encode(_Encoder(as_objects=as_objects), state, pinned)


def encode_rank(state: Any, *, pinned: bool = False) -> RankState:
    encoder = _Encoder(distributed=True)
    common = _encode(encoder, state, pinned)
    contents = (item.content for item in common.items)
    broadcast = [at for at, one in enumerate(contents) if isinstance(one, Array) and one.geometry in encoder.broadcast]
    return RankState(common, encode(encoder.own, pinned=pinned), broadcast)


@memory.collector_paused()
def _encode(encoder: "_Encoder", state: Any, pinned: bool) -> Encoded:
    (root,) = trampoline.run(encoder.visit([state], 0, plain=not encoder.as_objects))
    encoder.refuse_failures(root)
    encoded = encoder.finish(root)
    try:
        check(encoded.manifest)
    except CircularError as error:
        where = place(paths.path_of(encoder.nodes, root, error.args[0]))
        raise UnsupportedError(f"cannot store {where}: it is among the arguments that would make it.") from None
    ferries: Ferries = {}
    for item in encoded.items if pinned else ():  # only now, since a `state_dict()` may queue work on a device
        held = [one.array for one in item.content.held] if isinstance(item.content, scattered.Scattered) else []
        for content in (item.content, *held):
            content.use(ferries)
    return encoded


class _Encoder:
    def __init__(self, *, as_objects: bool = False, distributed: bool = False) -> None:
        self.as_objects = as_objects
        self._distributed = distributed
        self.own: dict[str, Any] = {}  # the values that are this rank's, by the keys that their nodes hold
        self.broadcast: set[Hashable] = set()  # by geometry
        self._per_rank: dict[int, Any] = {}  # by node
        self.nodes: list[Node] = []
        self._by_value: dict[Hashable, int] = {}
        self._by_identity: dict[int, int] = {}
        self._state_dicts: dict[int, Any] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._arrays: dict[int, Array] = {}  # by node, like the next two
        self._large: dict[int, Large] = {}
        self._failures: dict[int, str] = {}
        self._optimizers: list[tuple[Any, list[Any]]] = []
        self._lazies: list[StoredLazy] = []
        self._set_order = SetOrder()
        self._tensor_types: dict[type, Adapter] = {}  # those that have been met as plain tensors

    def visit(
        self, values: Sequence[Any], depth: int, *, plain: bool, in_pytree: bool = False
    ) -> trampoline.Call[tuple[int, ...]]:
        """The nodes of `values`. They are `plain` if only plain containers and pytrees lead to them."""
        indices = []
        for value in values:
            try:
                index = self._scalar(value) if type(value) in _SCALARS else self._plain_tensor(value)
                if index is not None:
                    indices.append(index)
                    continue
                within = in_pytree
                if plain:
                    if self._distributed and stateful.is_per_rank(value):
                        indices.append(self._stand_in(value))
                        continue
                    while type(value) is PerRank:
                        value = value.value
                    if stateful.is_stateful(value):
                        value, within = self._state_dict(value), False
                    elif in_pytree and jax_trees.is_code(value):
                        value = None  # like a static field, it comes from the target of a restore
                index = self._seen(value)
                if index is None:
                    is_pytree = plain and jax_trees.is_pytree(value)
                    found = self._pytree(value) if is_pytree else self._leaf_or_form(value)
                    if isinstance(found, Form):
                        index = yield self._composite(value, found, depth + 1, plain, within or is_pytree)
                    else:
                        index = found
            except UnstorableError as error:
                index = self._add(None)
                self._failures[index] = f"({type(value).__qualname__}): {error}"
            indices.append(index)
        return tuple(indices)

    def refuse_failures(self, root: int) -> None:
        if not self._failures:
            return
        visits = (visit for visit in paths.walk(self.nodes, root) if visit.node in self._failures)
        lines = [f"{place(visit.path)} {printable(self._failures[visit.node])}" for visit in visits]
        more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
        raise UnsupportedError(
            "cannot store " + "\n  nor ".join(lines[:_MOST_LISTED] + more) + ".\n"
            "Leave it out, or save the data that it is made from. Nothing was written."
        )

    def finish(self, root: int) -> Encoded:
        encoded = with_contents(Manifest(root, self.nodes, []), self._arrays, self._large)
        encoded.manifest.optimizers = self._describe_optimizers()
        keys = paths.Names()
        for visit in list(paths.walk(self.nodes, root)) if self._per_rank else ():
            if visit.node in self._per_rank:
                self.own[key := keys.take(visit.path)] = self._per_rank.pop(visit.node)
                self.nodes[visit.node] = Composite(PER_RANK, (self._add(key),))
        return encoded

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _plain_tensor(self, value: Any) -> int | None:
        """A short way for the usual leaf, of which a state may have 100,000."""
        adapter = self._tensor_types.get(type(value))
        try:
            found = adapter.split(value) if adapter and id(value) not in self._by_identity else None
        except Exception:  # the long way says what is wrong with it
            return None
        if not isinstance(found, Array):
            return None
        self._alive.append(value)
        index = self._by_identity[id(value)] = self._add(None)
        self._arrays[index] = found
        return index

    def _stand_in(self, value: Any) -> int:
        if id(value) not in self._by_identity:
            self._by_identity[id(value)] = self._add(None)
            self._per_rank[len(self.nodes) - 1] = value
        return self._by_identity[id(value)]

    def _scalar(self, value: Any) -> int:
        cls = type(value)
        inexact = cls is float or cls is complex
        key: Any = (cls, scalars.encode(value).data if inexact else value)
        index = self._by_value.get(key)
        if index is None and not (cls is str and len(value) <= blobs.LONGEST_INLINE):
            index = self._blob(value)
        if index is None:
            as_is = paths.is_utf8(value) if cls is str else abs(value) <= scalars.JSON_INT if cls is int else False
            index = self._add(value if as_is or value is None or cls is bool else scalars.encode(value))
        if not inexact or _equals_itself(value):
            self._by_value[key] = index
        return index

    def _blob(self, value: Any) -> int | None:
        found = blobs.large(value)
        if found is None:
            return None
        if type(value) is tuple:
            key = (tuple, found.stored.dtype, found.content.digest())
            if self._by_value.setdefault(key, len(self.nodes)) < len(self.nodes):
                return self._by_value[key]
        index = self._add(None)
        self._large[index] = found
        return index

    def _state_dict(self, owner: Any) -> Any:
        if id(owner) not in self._state_dicts:
            state = self._state_dicts[id(owner)] = stateful.StateDict(owner).state
            self._alive.append(owner)
            if self._distributed and torch_modules.is_module(owner):
                self.broadcast.update(map(_geometry, torch_modules.broadcast_buffers(owner)))
            if groups := torch_modules.optimizer_parameters(owner, state):
                self._optimizers.append((state, [parameter for group in groups for parameter in group]))
        return self._state_dicts[id(owner)]

    def _seen(self, value: Any) -> int | None:
        if type(value) in _SCALARS:
            return self._scalar(value)
        index = self._by_identity.get(id(value))
        if index == _IN_PROGRESS:  # a cycle, so it needs its index before its children have theirs
            index = self._by_identity[id(value)] = self._add(None)
        return index

    def _pytree(self, value: Any) -> Form:
        """A plain dict, so that it loads without its class, and saves again to the same bytes."""
        self._alive.append(value)
        children = jax_trees.Pytree(value).children
        return Form("dict", keys=list(children), values=list(children.values()))

    def _leaf_or_form(self, value: Any) -> int | Form:
        self._alive.append(value)
        if (blob := self._blob(value)) is not None:
            index = blob
        elif type(value) is bytearray:
            index = self._add(scalars.encode(value))
        else:
            found = (shared := self._scattered(value)) or table.split(value)
            if isinstance(found, Form):
                return found
            if not shared and (adapter := arrays.owner_of(value)) and adapter.is_mutable:
                self._tensor_types[type(value)] = adapter
            index = self._add(None)
            self._arrays[index] = found
            if isinstance(value, StoredLazy):
                self._lazies.append(value)
        self._by_identity[id(value)] = index
        return index

    def _scattered(self, value: Any) -> Array | None:
        found = None if self.as_objects else scattered.describe(value)
        if found is None:
            return None
        if found.node.device == "meta":
            raise UnstorableError("it is on the meta device, and has no values")
        if whole := found.whole():
            return whole
        if not self._distributed:
            raise UnstorableError("ranks share it. Have each of them save with group=, and outside any PerRank")
        return found

    def _composite(self, value: Any, form: Form, depth: int, plain: bool, in_pytree: bool) -> trampoline.Call[int]:
        if depth > limits.NESTING:
            raise too_deep()
        self._by_identity[id(value)] = _IN_PROGRESS
        if form.kind in SETS:
            form = form._replace(args=self._set_order.sort(form.args), items=self._set_order.sort(form.items))
        python_kinds.spread((*form.args, *form.items) if form.kind in SETS else form.keys)  # as a load will
        plain = plain and form.kind in CONTAINERS
        node = Composite(form.kind, name=form.name)
        if form.args:
            node.args = yield self.visit(form.args, depth, plain=plain, in_pytree=in_pytree)
        if form.items:
            node.items = yield self.visit(form.items, depth, plain=plain, in_pytree=in_pytree)
        if form.keys:
            node.keys = yield self.visit(form.keys, depth, plain=False)
            node.values = yield self.visit(form.values, depth, plain=plain, in_pytree=in_pytree)
        if form.state is not None:
            (node.state,) = yield self.visit([form.state], depth, plain=False)
        return self._settle(value, node)

    def _settle(self, value: Any, node: Composite) -> int:
        index = self._by_identity.pop(id(value))
        if index != _IN_PROGRESS:
            self.nodes[index] = node
        elif not table.is_immutable(node.kind) or node.held():
            index = self._add(node)
        elif node.kind in ("numpy.scalar", "Decimal") and not _equals_itself(value):
            return self._add(node)
        else:
            key = (node.kind, node.args, node.name)
            if key not in self._by_value:
                self._by_value[key] = self._add(node)
            index = self._by_value[key]
        self._by_identity[id(value)] = index
        return index

    def _describe_optimizers(self) -> list[Optimizer]:
        """Tie each slot to its parameter's node, by memory or by what an open checkpoint recorded."""
        found = []
        if self._optimizers:
            by_memory = {array.geometry: index for index, array in reversed(self._arrays.items()) if array.nbytes}
            for state, parameters in self._optimizers:
                slots = [Slot(tuple(one.shape), by_memory.get(_geometry(one))) for one in parameters]
                found.append(Optimizer(self._by_identity[id(state)], slots))
        for opened in {id(lazy._opened): lazy._opened for lazy in self._lazies}.values():
            for state, recorded in opened.optimizers:
                if id(state) in self._by_identity:
                    slots = [Slot(shape, self._by_identity.get(id(lazy))) for shape, lazy in recorded]
                    found.append(Optimizer(self._by_identity[id(state)], slots))
        return found


def _geometry(parameter: Any) -> Hashable:
    try:
        shared = scattered.describe(parameter)
        array = (shared.whole() or shared) if shared else arrays.adapter("torch").target(parameter)
    except UnstorableError:
        return None
    return array.geometry if array else None


def _equals_itself(value: Any) -> bool:
    """A NaN never shares a node: two of them may be keys of one dict."""
    return not value.is_nan() if hasattr(value, "is_nan") else bool(value == value)
