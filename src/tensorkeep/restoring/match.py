"""Walks a target beside the checkpoint's nodes, by true keys, and plans what goes where."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

from tensorkeep.arrays import jax_trees, torch_modules
from tensorkeep.arrays.base import UnstorableError
from tensorkeep.errors import place
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS
from tensorkeep.per_rank import PerRank
from tensorkeep.restoring import targets
from tensorkeep.restoring.leaves import Leaves
from tensorkeep.restoring.plan import Cell, Mode, Plan, assemble, put, put_items
from tensorkeep.rng import RNG
from tensorkeep.trampoline import Call
from tensorkeep.tree import stateful
from tensorkeep.tree.selection import Step
from tensorkeep.tree.stateful import StateDict


class PendingOptimizer(NamedTuple):
    state_dict: StateDict
    parameters: list[list[Any]]
    node: int
    path: str | None


class _Visit(NamedTuple):
    target: Any  # kept, so that its id is
    cell: Cell
    node: int
    path: str | None


class Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.saved = plan.saved
        self.report = plan.report
        self.optimizers: list[PendingOptimizer] = []
        self.leaves = Leaves(plan)
        self.reordered = False  # whether a module lists its keys in another order than the saved one
        self._visits: dict[int, _Visit] = {}  # of what is filled in place, by id
        self._ancestors: set[int] = set()
        self._pytrees = 0  # how many lie between the root and what is being matched

    def match(self, target: Any, node: int | None, path: str | None, mode: Mode, *, own: bool = False) -> Call[Cell]:
        if type(target) is PerRank:
            inner = yield self.match(target.value, node, path, mode, own=True)
            self.plan.steps.append(lambda: setattr(target, "value", inner.value))
            return Cell(target)
        is_stateful, is_sequence = stateful.is_stateful(target), targets.is_sequence(target)
        is_pytree = not is_stateful and jax_trees.is_pytree(target)
        is_container = is_stateful or is_pytree or is_sequence or targets.mapping_of(target) is not None
        cell = Cell(target)
        skipped = self.plan.skips(path, container=is_container)
        if skipped or node is None or self._is_gap(node):
            yield self._absent(target, path, quiet=skipped)
            return cell
        if problem := self.plan.other_world(node, wants_own=own or stateful.is_per_rank(target)):
            self.report.differ(path, problem)
            return cell
        in_place = jax_trees.is_mutable(target) if is_pytree else is_container and not isinstance(target, tuple)
        if in_place or targets.is_unusual(target):
            first = self._visits.setdefault(id(target), _Visit(target, cell, node, path))
            if first.cell is not cell and first.node != node and targets.holds_jax_arrays(target):
                # As in {"params": params, "ema": params}: to JAX these are two values, and no tie.
                self.plan.selection.spend()  # two cycles of different lengths would never end
                cell.value = yield targets.detach(target, {})
            elif first.cell is not cell:
                if not self.saved.may_be_equal(first.node, node):
                    where = place(first.path or "")
                    self.report.differ(path, f"is {where} too in the target, but not in the checkpoint")
                return first.cell
        if is_pytree:
            yield self._pytree(cell, node, path)
        elif is_container:
            method = self._stateful if is_stateful else self._sequence if is_sequence else self._mapping
            yield method(cell, node, path, mode)
        else:
            self.leaves.match(cell, node, path, mode, in_pytree=bool(self._pytrees))
        return cell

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
                    self._unexpected(step.child, here)
                else:
                    cells[key] = self.plan.take(Cell(), step.child, here)
                    self.plan.extras.setdefault(path or "", {})[step.label] = cells[key]
            elif mode is Mode.MODULE and torch_modules.is_made_on_load(owner, key, live[key]):
                cells[key] = self.plan.take(Cell(live[key]), step.child, here)
                self.leaves.note(live[key], step.child, here)
            else:
                in_module = mode is Mode.MODULE and targets.is_array(live[key])
                cells[key] = yield self.match(live[key], step.child, here, mode if in_module else below)
        for key, value in live.items():
            if key not in saved:
                cells[key] = yield self.match(value, None, paths.join(path, str(key)), below)
        return cells

    def _unexpected(self, node: int, path: str) -> None:
        if not self.plan.skips(path, container=self.saved.kind(node) in CONTAINERS):
            leaves = (leaf for leaf in self.plan.selection.leaves(node, path) if not self.plan.skips_leaf(leaf, path))
            if self._pytrees:  # a module with no state, which `nnx.state` leaves out
                leaves = (leaf for leaf in leaves if self.saved.mapping(leaf.node) != {})
            for leaf in (leaf for leaf in leaves if not self._is_gap(leaf.node)):
                self.report.unexpected.append(leaf.path)
                self.report.own.update([leaf.path] if self.plan.is_own(leaf.node) else [])

    def _is_gap(self, node: int) -> bool:
        return node == self.plan.selection.omitted or node in self.plan.source.own_values.vacant

    def _absent(self, target: Any, path: str | None, *, quiet: bool) -> Call[None]:
        """Walk a part that gets no values: to report it as missing unless `quiet`, and to note its tensors."""
        target = target.value if type(target) is PerRank else target
        identity = id(target)
        if identity in self._ancestors:
            return
        if torch_modules.is_module(target):
            self.plan.fills.modules[path] = target
            target = StateDict(target).state
        is_pytree = not stateful.is_stateful(target) and jax_trees.is_pytree(target)
        mapping = jax_trees.Pytree(target).children if is_pytree else targets.mapping_of(target)
        parts = [(str(key), value) for key, value in (mapping or {}).items()]
        if targets.is_sequence(target) and targets.holds_live_values(target):
            parts = list(zip(targets.labels(target), target, strict=True))
        self.leaves.note_variable(target, None, path)
        if not parts and not is_pytree:
            self.leaves.note(target, None, path)
            self.report.missing += [] if quiet else [path or ""]
        self._ancestors.add(identity)
        for label, value in parts:
            here = paths.join(path, label)
            is_array = targets.is_array(value) or jax_trees.is_array(value)
            skipped = self.plan.skips(here, container=not is_array and targets.holds_live_values(value))
            yield self._absent(value, here, quiet=quiet or skipped)
        self._ancestors.discard(identity)

    def _stateful(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        owner = cell.value
        try:
            state_dict = StateDict(owner)
        except UnstorableError as error:
            self.report.differ(path, f"cannot be restored: {error}")
            return
        live, saved = targets.mapping_of(state_dict.state), self.saved.mapping(node)
        parameters = torch_modules.optimizer_parameters(owner, state_dict.state)
        if live is not None and saved is None:
            self.leaves.differ(owner, node, path)
        elif parameters and saved is not None and {"state", "param_groups"} <= saved.keys():
            self.optimizers.append(PendingOptimizer(state_dict, parameters, node, path))
        elif live is None or saved is None:
            inner = yield self.match(state_dict.state, node, path, Mode.INNER)
            self.plan.steps.append(lambda: state_dict.load(inner.value, path))
        elif torch_modules.is_module(owner):
            self.plan.fills.modules[path] = owner
            self.reordered |= [key for key in saved if key in live] != [key for key in live if key in saved]
            cells = yield self.children(live, saved, path, Mode.MODULE, owner)
            # Modules tell an older layout of theirs by these, which a renaming would leave under stale keys.
            versions = None if self.plan.renamed else self.saved.attribute(node, "_metadata")
            self.plan.steps.append(lambda: state_dict.load(assemble(live, cells), path, versions))
        else:
            for name, value in getattr(owner, "__dict__", {}).items():
                if torch_modules.is_module(value):  # so that a wrapper's meta model gets memory too
                    self.plan.fills.modules.setdefault(paths.join(path, name), value)
            cells = yield self.children(live, saved, path, Mode.STATE)
            # The generators go last, in case another object draws from them as it loads.
            steps = self.plan.last_steps if isinstance(owner, RNG) else self.plan.steps
            steps.append(lambda: state_dict.load(assemble(state_dict.state, cells), path))

    def _pytree(self, cell: Cell, node: int, path: str | None) -> Call[None]:
        """Its children are held to their keys, and its static fields stay the target's."""
        saved = self.saved.mapping(node)
        if saved is None:
            self.leaves.differ(cell.value, node, path)
            return
        try:
            tree = jax_trees.Pytree(cell.value)
        except UnstorableError as error:
            self.report.differ(path, f"cannot be restored: {error}")
            return
        self.leaves.note_variable(tree.owner, node, path)
        live = tree.children if jax_trees.is_mutable(tree.owner) else (yield targets.detach(tree.children, {}))
        self._pytrees += 1
        cells = yield self.children(live, saved, path, Mode.PLAIN)
        self._pytrees -= 1
        self.plan.steps.append(lambda: setattr(cell, "value", tree.with_children({k: cells[k].value for k in live})))

    def _is_live(self, target: Any) -> bool:
        return targets.holds_live_values(target, in_pytree=bool(self._pytrees))

    def _mapping(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        target, saved = cell.value, self.saved.mapping(node)
        live = targets.mapping_of(target)
        assert live is not None
        if mode is Mode.PLAIN:
            # An empty dict and a tally are there to be filled with whatever was saved.
            is_data = path is not None and (not live or type(target) in (Counter, defaultdict))
            held_to_keys = not is_data or self._is_live(target)
        else:  # an empty saved dict is an object's state from before it had made anything
            held_to_keys = saved != {} and targets.holds_live_values(target)
        if saved is None and held_to_keys and targets.is_plain_mapping(target):
            self.leaves.differ(target, node, path)
        elif saved is None or not (held_to_keys or self.plan.leaves_out(node, path)):
            self.leaves.replace(cell, node, path, mode, in_pytree=bool(self._pytrees))
        else:
            cells = yield self.children(live, saved, path, mode if held_to_keys else Mode.INNER)
            if mode is Mode.PLAIN:
                self.plan.steps.append(partial(put, live, cells))
            else:
                self.plan.steps.append(lambda: setattr(cell, "value", assemble(target, cells)))

    def _sequence(self, cell: Cell, node: int, path: str | None, mode: Mode) -> Call[None]:
        target, steps = cell.value, self.saved.sequence(node)
        is_live = self._is_live(target)
        held_to_length = mode is Mode.PLAIN and is_live
        if steps is None and held_to_length and self._pytrees and (named := self.saved.mapping(node)) is not None:
            # flax and Orbax store a sequence as a dict, under its fields or its positions as text.
            live = dict(zip(targets.labels(target), target, strict=True))
            cells = yield self.children(live, {step.label: step for step in named.values()}, path, mode)
            self.plan.steps.append(partial(put_items, cell, [cells[key] for key in live], in_place=True))
        elif steps is None and held_to_length:
            if len(target) or self.plan.nodes[node] is not None:  # Orbax stores an empty one as None
                self.leaves.differ(target, node, path)
        elif steps is None or not (
            held_to_length or (len(steps) == len(target) and (is_live or self.plan.leaves_out(node, path)))
        ):
            self.leaves.replace(cell, node, path, mode, in_pytree=bool(self._pytrees))
        else:
            # Named tuples match by field. Against a plain sequence, they have only their positions.
            by_name = hasattr(target, "_fields") and self.saved.kind(node) == "namedtuple"
            keys = targets.labels(target) if by_name else range(len(target))
            saved = {step.label if by_name else step.key: step for step in steps}
            cells = yield self.children(dict(zip(keys, target, strict=True)), saved, path, mode)
            self.plan.steps.append(partial(put_items, cell, [cells[key] for key in keys], in_place=mode is Mode.PLAIN))
