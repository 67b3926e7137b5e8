"""Walks a target beside the checkpoint's nodes, by true keys, and plans what goes where."""

import copy
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorkeep import arrays, dtypes
from tensorkeep.arrays import torch_modules
from tensorkeep.arrays.base import Adapter, Array, UnstorableError
from tensorkeep.dtypes import DType
from tensorkeep.errors import quote
from tensorkeep.format import paths
from tensorkeep.format.manifest import MAPPINGS, SEQUENCES, Blob, Composite, Scalar, Tensor
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Fill
from tensorkeep.restoring.plan import ABSENT, Cell, Mode, Plan
from tensorkeep.rng import RNG
from tensorkeep.trampoline import Call
from tensorkeep.tree import stateful
from tensorkeep.tree.loading import Want
from tensorkeep.tree.selection import Step
from tensorkeep.tree.stateful import StateDict

_EXTRA_STATE = "_extra_state"


class PendingOptimizer(NamedTuple):
    state_dict: StateDict
    parameters: list[list[Any]]
    node: int
    path: str | None


class Location(NamedTuple):
    """Where one of the target's tensors is, and the node of the same keys if there is one."""

    path: str
    node: int | None


class Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.report = plan.report
        self.optimizers: list[PendingOptimizer] = []
        self.locations: dict[Hashable, list[Location]] = {}  # by the geometry of a tensor
        self.reordered = False  # whether a module lists its keys in another order than the saved one
        self._cells: dict[tuple[int, int | None], tuple[Cell, Any]] = {}

    def match(self, target: Any, node: int | None, path: str | None, mode: Mode, *, quiet: bool = False) -> Call[Cell]:
        """Without a node, the target is walked only to be reported as missing, unless `quiet`."""
        is_stateful = stateful.is_stateful(target)
        is_container = is_stateful or targets.mapping_of(target) is not None or targets.is_sequence(target)
        if self.plan.skips(path, container=is_container):
            node, quiet = None, True
        if is_container:
            known = self._cells.get((id(target), node))
            if known and (node is not None or quiet or known[1] is None):
                return known[0]
        cell = Cell(target)
        if node is None:
            self._cells[id(target), None] = (cell, None)  # until it is left, which ends a cycle
            yield self._absent(target, path, quiet)
            self._cells[id(target), None] = (cell, (target,))
        elif not is_container:
            self._leaf(cell, node, path, mode)
        else:
            self._cells[id(target), node] = (cell, (target,))
            method = self._stateful if is_stateful else self._sequence if targets.is_sequence(target) else self._mapping
            yield method(cell, node, path, mode)
        return cell

    def saved_children(self, node: int) -> dict[Any, Step] | None:
        """A saved mapping's children by their true keys."""
        found = self.plan.nodes[node]
        if type(found) is not Composite or found.kind not in MAPPINGS:
            return None
        steps = self.plan.selection.steps(node) or []
        return {self.plan.peek(step.key[0]) if isinstance(step.key, tuple) else step.key: step for step in steps}

    def children(
        self, live: dict[Any, Any], saved: dict[Any, Step], path: str | None, mode: Mode, owner: Any = None
    ) -> Call[dict[Any, Cell]]:
        """Match two mappings key by key, in the saved order."""
        cells = {}
        below = Mode.PLAIN if mode is Mode.PLAIN else Mode.INNER
        for key, step in saved.items():
            here = paths.join(path, step.label)
            if key not in live:
                if mode in (Mode.PLAIN, Mode.MODULE):
                    self.unexpected(step.child, here)
                else:
                    cells[key] = self.take_unless_skipped(Cell(), step.child, here)
            elif mode is Mode.MODULE and _comes_from_file(owner, key, live[key]):
                cells[key] = self.take_unless_skipped(Cell(live[key]), step.child, here)
                self.report.matched.append(here)
            else:
                in_module = mode is Mode.MODULE and targets.is_array(live[key])
                cells[key] = yield self.match(live[key], step.child, here, mode if in_module else below)
        for key, value in live.items():
            if key not in saved:
                cells[key] = yield self.match(value, None, paths.join(path, str(key)), below)
        return cells

    def take_unless_skipped(self, cell: Cell, node: int, path: str) -> Cell:
        skipped = self.plan.skips(path, container=self.plan.selection.steps(node) is not None)
        return cell if skipped else self.plan.take(cell, node, path, bound=True)

    def unexpected(self, node: int, path: str) -> None:
        if not self.plan.skips(path, container=self.plan.selection.steps(node) is not None):
            leaves = self.plan.selection.leaves(node, path)
            self.report.unexpected += [leaf.path for leaf in leaves if not self.plan.skips_leaf(leaf, path)]

    def cast_for(self, saved: DType, live: DType) -> DType | None:
        """The cast that the caller asked for, if it is the one that would make a tensor fit."""
        return live if saved != live and live == self.plan.options.dtype and saved.is_wide_float else None

    def describe(self, node: int) -> str:
        found = self.plan.nodes[node]
        if tensor := self.plan.tensor_at(node):
            view = self.plan.source.manifest.view(tensor[1])
            return f"{dtypes.lookup(view.dtype).label} {view.shape}"
        if type(found) is Composite and found.name:
            return f"an object ({quote(found.name.replace(':', '.'))})"
        return (
            f"a {quote(found.kind)}" if isinstance(found, (Composite, Blob, Scalar)) else f"a {type(found).__name__!r}"
        )

    def _differ(self, target: Any, node: int, path: str | None, hint: str = "") -> None:
        live = targets.describe(target)
        self.report.differ(path, f"is {self.describe(node)} in the checkpoint, and {live} in the target{hint}")

    def _absent(self, target: Any, path: str | None, quiet: bool) -> Call[None]:
        if torch_modules.is_module(target):
            self.plan.fills.modules[path] = target
            target = StateDict(target).state
        mapping = targets.mapping_of(target)
        if mapping:
            for key, value in mapping.items():
                yield self.match(value, None, paths.join(path, str(key)), Mode.INNER, quiet=quiet)
        elif targets.is_sequence(target) and targets.holds_live_values(target):
            for label, value in zip(targets.labels(target), target, strict=True):
                yield self.match(value, None, paths.join(path, label), Mode.INNER, quiet=quiet)
        else:
            if found := dense(target):
                self.locations.setdefault(found[1].geometry, []).append(Location(path or "", None))
            if not quiet:
                self.report.missing.append(path or "")

    def _stateful(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        owner = cell.value
        try:
            state_dict = StateDict(owner)
        except UnstorableError as error:
            self.report.differ(path, f"cannot be restored: {error}")
            return
        live, saved = targets.mapping_of(state_dict.state), self.saved_children(node)
        parameters = torch_modules.optimizer_parameters(owner, state_dict.state)
        if live is not None and saved is None:
            self._differ(owner, node, path)
        elif parameters is not None and saved is not None and {"state", "param_groups"} <= saved.keys():
            self.optimizers.append(PendingOptimizer(state_dict, parameters, node, path))
        elif live is None or saved is None:
            inner = yield self.match(state_dict.state, node, path, Mode.INNER)
            self.plan.steps.append(lambda: state_dict.load(inner.value))
        elif torch_modules.is_module(owner):
            self.plan.fills.modules[path] = owner
            self.reordered |= [key for key in saved if key in live] != [key for key in live if key in saved]
            cells = yield self.children(live, saved, path, Mode.MODULE, owner)
            self.plan.steps.append(partial(_load_module, state_dict, cells, self._versions(node)))
        else:
            cells = yield self.children(live, saved, path, Mode.STATE)
            # The generators go last, in case another object draws from them as it loads.
            steps = self.plan.last_steps if isinstance(owner, RNG) else self.plan.steps
            steps.append(lambda: state_dict.load(assemble(state_dict.state, cells)))

    def _versions(self, node: int) -> Any:
        """A saved state dict's `_metadata`, by which modules tell an older layout of theirs."""
        found = self.plan.nodes[node]
        if self.plan.renamed or type(found) is not Composite or found.state is None:
            return None
        step = (self.saved_children(found.state) or {}).get("_metadata")
        return self.plan.peek(step.child) if step else None

    def _mapping(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        target, saved = cell.value, self.saved_children(node)
        live = targets.mapping_of(target)
        assert live is not None
        held_to_keys = (mode is Mode.PLAIN and (bool(live) or path is None)) or targets.holds_live_values(target)
        if saved is None and held_to_keys and targets.is_plain_mapping(target):
            self._differ(target, node, path)
        elif saved is None or not (held_to_keys or self._skips_within(node, path)):
            self._replace(cell, node, path, mode)
        else:
            cells = yield self.children(live, saved, path, mode if live or path is None else Mode.INNER)
            if mode is Mode.PLAIN:
                self.plan.steps.append(partial(_put, live, cells))
            else:
                self.plan.steps.append(lambda: setattr(cell, "value", assemble(target, cells)))

    def _sequence(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        target, found = cell.value, self.plan.nodes[node]
        steps = self.plan.selection.steps(node) if type(found) is Composite and found.kind in SEQUENCES else None
        held_to_length = mode is Mode.PLAIN and targets.holds_live_values(target)
        if steps is None and held_to_length:
            self._differ(target, node, path)
            return
        comparable = steps is not None and len(steps) == len(target)
        if steps is None or not (
            held_to_length or (comparable and (targets.holds_live_values(target) or self._skips_within(node, path)))
        ):
            self._replace(cell, node, path, mode)
            return
        # Named tuples match by field. Against a plain sequence, they have only their positions.
        by_name = hasattr(target, "_fields") and type(found) is Composite and found.kind == "namedtuple"
        keys = targets.labels(target) if by_name else range(len(target))
        saved = {step.label if by_name else step.key: step for step in steps}
        cells = yield self.children(dict(zip(keys, target, strict=True)), saved, path, mode)
        self.plan.steps.append(partial(_put_items, cell, [cells[key] for key in keys], in_place=mode is Mode.PLAIN))

    def _skips_within(self, node: int, path: str | None) -> bool:
        plan = self.plan
        return bool(plan.skip.patterns) and any(
            plan.skips_leaf(leaf, path) for leaf in plan.selection.leaves(node, path)
        )

    def _replace(self, cell: Cell, node: int, path: str | None, mode: Mode) -> None:
        target = cell.value
        self.report.matched.append(path or "")
        self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN)
        if mode is Mode.PLAIN:
            self.plan.steps.append(lambda: setattr(cell, "value", targets.refill(target, cell.value)))

    def _leaf(self, cell: Cell, node: int, path: str | None, mode: Mode) -> None:
        target = cell.value
        found, saved = dense(target), self.plan.tensor_at(node)
        if found and saved:
            self.report.matched.append(path or "")
            self.locations.setdefault(found[1].geometry, []).append(Location(path or "", saved[0]))
            self._tensor(cell, *found, node, saved[1], path, mode)
        elif mode is Mode.INNER or not (targets.is_array(target) or targets.generator_kind(target)):
            self._replace(cell, node, path, mode)
        elif not saved and (
            type(self.plan.nodes[node]) is not Composite or self.plan.selection.steps(node) is not None
        ):
            self._differ(target, node, path)
        else:
            self.report.matched.append(path or "")
            self.plan.take(cell, node, path, bound=True, fault=partial(targets.fault, target))
            if mode is Mode.PLAIN:
                self.plan.steps.append(lambda: setattr(cell, "value", targets.assign(target, cell.value)))

    def _tensor(
        self, cell: Cell, adapter: Adapter, array: Array, node: int, saved: Tensor, path: str | None, mode: Mode
    ) -> None:
        view = self.plan.source.manifest.view(saved)
        dtype = dtypes.lookup(view.dtype)
        cast = self.cast_for(dtype, array.dtype)
        not_made_yet = mode is Mode.INNER and not array.nbytes
        if not not_made_yet and (view.shape != array.shape or (cast or dtype) != array.dtype):
            castable = view.shape == array.shape and dtype.is_wide_float and array.dtype.is_wide_float
            self._differ(cell.value, node, path, f" (dtype={array.dtype.name!r} would cast it)" if castable else "")
        elif mode is not Mode.INNER and adapter.is_writable(cell.value):
            self.plan.fills.add(Fill(path or "", cell.value, adapter, array, saved, cast))
        else:
            # Another object's `load_state_dict` must not be handed its own tensors: it may clear them first.
            device = None if array.node.device in ("cpu", "meta") else array.node.device
            self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN, want=Want(adapter, cast, device))


def dense(target: Any) -> tuple[Adapter, Array] | None:
    """A target's description, if it is a tensor whose memory can take stored bytes."""
    adapter = arrays.owner_of(target) if targets.is_array(target) else None
    try:
        array = adapter.target(target) if adapter else None
    except (UnstorableError, ValueError):
        return None
    return (adapter, array) if adapter and array else None


def assemble(model: Any, cells: dict[Any, Cell]) -> Any:
    """A new mapping of the model's type: an object's own containers are never changed behind its back."""
    made = copy.copy(model)
    mapping = targets.mapping_of(made)
    assert mapping is not None
    mapping.clear()
    _put(mapping, cells)
    return made


def _comes_from_file(module: Any, key: Any, value: Any) -> bool:
    """Whether a module's entry is one that a fresh module has not made yet."""
    if not isinstance(key, str):
        return False
    if key.rpartition(".")[2] == _EXTRA_STATE or torch_modules.is_uninitialized(value):
        return True
    empty = torch_modules.is_tensor(value) and not value.numel()
    return empty and torch_modules.resizes_on_load(torch_modules.locate(module, key)[1])


def _load_module(state_dict: StateDict, cells: dict[Any, Cell], versions: Any) -> None:
    state = assemble(state_dict.state, cells)
    if isinstance(versions, dict) and hasattr(state, "_metadata"):
        saved = {key: version for key, version in versions.items() if type(version) is dict}
        state._metadata = {**state._metadata, **saved}
    state_dict.load(state)


def _put(mapping: dict[Any, Any], cells: dict[Any, Cell]) -> None:
    for key, cell in cells.items():
        if cell.value is not ABSENT:
            mapping[key] = cell.value


def _put_items(cell: Cell, cells: Sequence[Cell], *, in_place: bool) -> None:
    target, items = cell.value, [child.value for child in cells]
    if in_place and not isinstance(target, tuple):
        target.clear()
        target.extend(items)
    elif not in_place or any(new is not old for new, old in zip(items, target, strict=True)):
        cell.value = targets.rebuild(target, items)
