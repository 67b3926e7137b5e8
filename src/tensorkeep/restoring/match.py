"""Walks a target beside the checkpoint's nodes, by true keys, and plans what goes where."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from tensorkeep import dtypes
from tensorkeep.arrays import jax_trees, torch_modules
from tensorkeep.arrays.base import Adapter, Array, UnstorableError
from tensorkeep.arrays.scattered import Boxes, Scattered
from tensorkeep.errors import place
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS, Tensor
from tensorkeep.per_rank import PerRank
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Fill
from tensorkeep.restoring.plan import Cell, Mode, Plan, assemble, put, put_items
from tensorkeep.restoring.remakes import Remaker
from tensorkeep.rng import RNG
from tensorkeep.trampoline import Call
from tensorkeep.tree import stateful
from tensorkeep.tree.loading import Want
from tensorkeep.tree.selection import Step
from tensorkeep.tree.stateful import StateDict


class PendingOptimizer(NamedTuple):
    state_dict: StateDict
    parameters: list[list[Any]]
    node: int
    path: str | None


class Location(NamedTuple):
    """Where one of the target's tensors is, and the node of the same keys if there is one."""

    path: str
    node: int | None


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
        self.locations: dict[Hashable, list[Location]] = {}  # by `targets.locator`
        self.reordered = False  # whether a module lists its keys in another order than the saved one
        self._visits: dict[int, _Visit] = {}  # of what is filled in place, by id
        self._ancestors: set[int] = set()
        self._remaker = Remaker(plan)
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
            self._leaf(cell, node, path, mode)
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
            elif mode is Mode.MODULE and torch_modules.is_made_on_load(owner, key, live[key]):
                cells[key] = self.plan.take(Cell(live[key]), step.child, here)
                self._note(live[key], step.child, here)
            else:
                in_module = mode is Mode.MODULE and targets.is_array(live[key])
                cells[key] = yield self.match(live[key], step.child, here, mode if in_module else below)
        for key, value in live.items():
            if key not in saved:
                cells[key] = yield self.match(value, None, paths.join(path, str(key)), below)
        return cells

    def excuse_ties(self) -> None:
        """A tensor is not missing if it is filled under another path: stock files keep one name for a tie."""
        groups = (group for group in self.locations.values() if any(one.node is not None for one in group))
        tied = {one.path for group in groups for one in group}
        self.report.missing = [path for path in self.report.missing if path not in tied]

    def _note(self, target: Any, node: int | None, path: str | None) -> None:
        if node is not None:
            self.report.matched.append(path or "")
        if targets.is_array(target):
            self.locations.setdefault(targets.locator(target), []).append(Location(path or "", node))

    def _note_variable(self, target: Any, node: int | None, path: str | None) -> None:
        """An NNX variable is tied by identity, and `nnx.state` keeps one of its paths."""
        if jax_trees.is_variable(target):
            self.locations.setdefault(id(target), []).append(Location(paths.join(path, "value"), node))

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

    def _differ(self, target: Any, node: int, path: str | None, hint: str = "") -> None:
        self.saved.check_present(node)
        saved, live = self.saved.describe(node), targets.describe(target)
        self.report.differ(path, f"is {saved} in the checkpoint, and {live} in the target{hint}")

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
        self._note_variable(target, None, path)
        if not parts and not is_pytree:
            self._note(target, None, path)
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
            self._differ(owner, node, path)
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
            self._differ(cell.value, node, path)
            return
        try:
            tree = jax_trees.Pytree(cell.value)
        except UnstorableError as error:
            self.report.differ(path, f"cannot be restored: {error}")
            return
        self._note_variable(tree.owner, node, path)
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
            self._differ(target, node, path)
        elif saved is None or not (held_to_keys or self.plan.leaves_out(node, path)):
            self._replace(cell, node, path, mode)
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
                self._differ(target, node, path)
        elif steps is None or not (
            held_to_length or (len(steps) == len(target) and (is_live or self.plan.leaves_out(node, path)))
        ):
            self._replace(cell, node, path, mode)
        else:
            # Named tuples match by field. Against a plain sequence, they have only their positions.
            by_name = hasattr(target, "_fields") and self.saved.kind(node) == "namedtuple"
            keys = targets.labels(target) if by_name else range(len(target))
            saved = {step.label if by_name else step.key: step for step in steps}
            cells = yield self.children(dict(zip(keys, target, strict=True)), saved, path, mode)
            self.plan.steps.append(partial(put_items, cell, [cells[key] for key in keys], in_place=mode is Mode.PLAIN))

    def _replace(self, cell: Cell, node: int, path: str | None, mode: Mode) -> None:
        target = cell.value
        if mode is Mode.PLAIN and targets.would_be_left_behind(target, is_root=path is None):
            self.report.differ(
                path,
                f"is {targets.describe(target)}, which cannot be filled in place. Put its parts in a dict, "
                "or give it state_dict() and load_state_dict()",
            )
            return
        self.report.matched.append(path or "")
        self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN or bool(self._pytrees))
        if mode is Mode.PLAIN:
            self.plan.steps.append(lambda: setattr(cell, "value", targets.refill(target, cell.value)))

    def _leaf(self, cell: Cell, node: int, path: str | None, mode: Mode) -> None:
        target = cell.value
        found, saved = targets.dense(target), self.saved.tensor(node)
        in_pytree = self._pytrees and mode is Mode.PLAIN
        if jax_trees.is_array(target):
            self._remaker.match(cell, node, path, mode)
        elif in_pytree and self.plan.nodes[node] is None and jax_trees.is_code(target):
            self.report.matched.append(path or "")
        elif in_pytree and (target is None or jax_trees.is_code(target)) and self._has_tensors(node):
            self._differ(target, node, path)  # such as a bias in a layer that was made without one
        elif found and saved:
            self._note(target, node, path)
            self._tensor(cell, *found, node, saved, path, mode)
        elif not found and (shared := targets.shared(target)):
            self._note(target, node, path)
            self._shared(cell, shared, node, path, mode)
        elif mode is Mode.INNER or not (targets.is_array(target) or targets.generator_kind(target)):
            self._replace(cell, node, path, mode)
        elif not saved and self.saved.kind(node) in (None, *CONTAINERS):
            self._differ(target, node, path)
        else:
            self._note(target, node, path)
            self.plan.take(cell, node, path, fault=partial(targets.fault, target))
            if mode is Mode.PLAIN or targets.is_sparse(target):  # a module's own load cannot resize a sparse one
                self.plan.steps.append(lambda: setattr(cell, "value", targets.assign(target, cell.value)))

    def _has_tensors(self, node: int) -> bool:
        return any(type(self.plan.nodes[visit.node]) is Tensor for visit in paths.walk(self.plan.nodes, node))

    def _shared(self, cell: Cell, shared: Scattered | str, node: int, path: str | None, mode: Mode) -> None:
        saved = self.saved.tensor(node)
        if isinstance(shared, str):
            self.report.differ(path, f"cannot be restored: {shared}")
        elif saved is None or not self._fits(saved, shared):
            self._differ(cell.value, node, path, self._cast_hint(saved, shared) if saved else "")
        else:
            cast = self.plan.cast_for(dtypes.lookup(self.saved.view(saved).dtype), shared.dtype)
            if mode is Mode.INNER and type(cell.value) is not Boxes and shared.node.device != "meta":
                cell.value, shared = targets.fresh_like(cell.value, shared.shape, shared.dtype)
            self.plan.fills.add_boxes(path or "", cell.value, shared, saved, cast)

    def _fits(self, saved: Tensor, array: Array) -> bool:
        view = self.saved.view(saved)
        dtype = dtypes.lookup(view.dtype)
        return view.shape == array.shape and (self.plan.cast_for(dtype, array.dtype) or dtype) == array.dtype

    def _cast_hint(self, saved: Tensor, array: Array) -> str:
        view = self.saved.view(saved)
        castable = view.shape == array.shape and dtypes.lookup(view.dtype).is_wide_float and array.dtype.is_wide_float
        return f" (dtype={array.dtype.name!r} would cast it)" if castable else ""

    def _tensor(
        self, cell: Cell, adapter: Adapter, array: Array, node: int, saved: Tensor, path: str | None, mode: Mode
    ) -> None:
        cast = self.plan.cast_for(dtypes.lookup(self.saved.view(saved).dtype), array.dtype)
        fits, device = self._fits(saved, array), array.node.device
        if not fits and not (mode is Mode.INNER and not array.nbytes):  # an empty one has not been made yet
            self._differ(cell.value, node, path, self._cast_hint(saved, array))
        elif fits and adapter.is_writable(cell.value) and (mode is not Mode.INNER or device == "meta"):
            self.plan.fills.add(Fill(path or "", cell.value, adapter, array, saved, cast))
        else:
            # Another object's `load_state_dict` must not be handed its own tensors: it may clear them first.
            want = Want(adapter, cast, None if device in ("cpu", "meta") else device)
            self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN, want=want)
