"""Gives each of a torch optimizer's parameters its own saved slot.

torch matches slots by position and casts them to the parameter's dtype. Here they match by the
parameter that they belonged to, wherever the checkpoint records it, and keep their bits.
"""

from collections.abc import Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensorkeep import arrays, dtypes
from tensorkeep.arrays import torch_modules
from tensorkeep.errors import place
from tensorkeep.format import paths
from tensorkeep.format.manifest import Slot, Tensor
from tensorkeep.restoring.fills import Fill
from tensorkeep.restoring.match import Matcher, PendingOptimizer, assemble, dense
from tensorkeep.restoring.plan import ABSENT, Cell, Mode
from tensorkeep.trampoline import Call
from tensorkeep.tree.loading import Want
from tensorkeep.tree.selection import Step

_OWN_KEYS = ("params", "param_names")  # of a group: these describe the live optimizer
# In torch's own optimizers, these always have their parameter's shape.
_SHAPED_LIKE_PARAMETER = frozenset({"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"})


class _Live(NamedTuple):
    group: int
    id: int
    parameter: Any
    paths: list[str]  # where the target has it, outside the optimizer
    identities: list[Hashable]  # the saved tensors at those paths


class _Saved(NamedTuple):
    group: int
    id: int
    record: Slot | None
    identity: Hashable  # of its parameter; None if the checkpoint does not have that


def match(matcher: Matcher, pending: PendingOptimizer) -> Call[None]:
    return _OptimizerMatch(matcher, pending).run()


class _OptimizerMatch:
    def __init__(self, matcher: Matcher, pending: PendingOptimizer) -> None:
        self.matcher = matcher
        self.plan = matcher.plan
        self.pending = pending
        self.live = pending.state_dict.state
        self.state_path = paths.join(pending.path, "state")
        self.groups_path = paths.join(pending.path, "param_groups")

    def run(self) -> Call[None]:
        matcher, pending = self.matcher, self.pending
        saved = matcher.saved_children(pending.node) or {}
        slots = matcher.saved_children(saved.pop("state").child)
        steps = self.plan.selection.steps(saved.pop("param_groups").child) or []
        groups = [matcher.saved_children(step.child) or {} for step in steps]
        ids = torch_modules.slot_ids([{"params": self.plan.peek(g["params"].child)} for g in groups if "params" in g])
        if slots is None or ids is None or len(ids) != len(groups):
            matcher.report.differ(pending.path, "is an optimizer in the target, but not in the checkpoint")
            return

        pairs = self._pair(self._live_parameters(), self._saved_parameters(ids))
        state = {key: Cell(value) for key, value in self.live["state"].items()}
        for live, found in pairs:
            self._slot(state, live, found, slots.get(found.id))
        known = {slot for row in ids for slot in row}
        for key, step in slots.items():
            if key not in known:  # some optimizers keep state that belongs to no parameter
                cell = state.setdefault(key, Cell())
                matcher.take_unless_skipped(cell, step.child, paths.join(self.state_path, step.label))

        settings = yield self._groups(groups, pairs)
        others = {key: value for key, value in self.live.items() if key not in ("state", "param_groups")}
        extras = yield matcher.children(others, saved, pending.path, Mode.STATE)
        self.plan.steps.append(partial(self._load, state, settings, extras))

    def _identity(self, node: int | None) -> Hashable:
        """Equal for tied parameters, whichever of their paths they are found under."""
        found = None if node is None else self.plan.nodes[node]
        return (found.stored, found.view) if type(found) is Tensor else None

    @cached_property
    def _saved_by_path(self) -> dict[str, int]:
        leaves = self.plan.selection.leaves(self.plan.selection.root, None)
        return {leaf.path: tensor[0] for leaf in leaves if (tensor := self.plan.tensor_at(leaf.node))}

    def _live_parameters(self) -> list[_Live]:
        found = []
        for number, (group, parameters) in enumerate(
            zip(self.live["param_groups"], self.pending.parameters, strict=True)
        ):
            for slot, parameter in zip(group["params"], parameters, strict=True):
                described = dense(parameter)
                where = (
                    self.matcher.locations.get(described[1].geometry, []) if described and described[1].nbytes else []
                )
                # A skipped parameter was matched with no node, but its path still says which it is.
                nodes = [self._saved_by_path.get(one.path) if one.node is None else one.node for one in where]
                identities = [self._identity(node) for node in nodes if node is not None]
                found.append(_Live(number, slot, parameter, [one.path for one in where], identities))
        return found

    def _saved_parameters(self, ids: list[list[int]]) -> list[_Saved]:
        node = self.plan.selection.origins.get(self.pending.node, self.pending.node)
        flat = [(number, slot) for number, row in enumerate(ids) for slot in row]
        optimizers = self.plan.source.manifest.optimizers
        records = next((one.slots for one in optimizers if one.node == node and len(one.slots) == len(flat)), None)
        if records is None:
            return [_Saved(number, slot, None, None) for number, slot in flat]
        return [
            _Saved(*pair, record, self._identity(record.parameter)) for pair, record in zip(flat, records, strict=True)
        ]

    def _pair(self, live: list[_Live], saved: list[_Saved]) -> list[tuple[_Live, _Saved]]:
        by_identity = {one.identity: one for one in saved if one.identity}
        pairs, unpaired = [], []
        for one in live:
            found = next((by_identity[identity] for identity in one.identities if identity in by_identity), None)
            if found:
                pairs.append((one, found))
            else:
                unpaired.append(one)
        taken = {found.id for _, found in pairs}
        left = [one for one in saved if one.id not in taken]
        # Positions are all there is for parameters that either side has nowhere but in the optimizer.
        if [one.group for one in unpaired] == [one.group for one in left]:
            by_position = list(zip(unpaired, left, strict=True))
            if all(not one.paths or not found.identity for one, found in by_position):
                if self.matcher.reordered and any(one.paths for one in unpaired):
                    self.plan.cautions.append(
                        f"{place(self.pending.path or '')} was matched by position, but the model lists its "
                        "parameters in another order than the saved one, so they may have each other's moments. "
                        "Save the optimizer itself beside its model, and not its state_dict()."
                    )
                return pairs + by_position
        self._report_unpaired(unpaired, left)
        return pairs

    def _report_unpaired(self, live: list[_Live], saved: list[_Saved]) -> None:
        report, skips = self.matcher.report, self._skips
        for one in live:
            if not (skips(self.state_path) or any(map(skips, one.paths))):
                name = place(one.paths[0]) if one.paths else f"number {one.id}"
                report.differ(self.state_path, f"has no slot in the checkpoint for the parameter {name}")
        names = {self._identity(node): path for path, node in self._saved_by_path.items()} if saved else {}
        for found in saved:
            path = paths.join(self.state_path, str(found.id))
            owner = names.get(found.identity)
            if not (skips(path) or (owner and skips(owner))):
                of = f"the parameter {place(owner)}" if owner else "a parameter"
                report.differ(path, f"belongs to {of} that the target's optimizer lacks")

    def _skips(self, path: str) -> bool:
        """Whether `skip` covers a path, or a container on the way to it."""
        ends = [at for at, character in enumerate(path) if character == "/"] if self.plan.skip.patterns else []
        return any(self.plan.skips(path[:end], container=True) for end in [*ends, len(path)])

    def _slot(self, state: dict[Any, Cell], live: _Live, found: _Saved, step: Step | None) -> None:
        path = paths.join(self.state_path, str(found.id))
        if self._skips(path):
            return
        if step is None:  # it had not been stepped
            state.pop(live.id, None)
            return
        old = self.live["state"].get(live.id, {})
        saved = self.matcher.saved_children(step.child)
        if saved is None or not isinstance(old, dict):
            self.plan.take(state.setdefault(live.id, Cell()), step.child, path, bound=True)
            return
        wanted = {key: part for key, part in saved.items() if not self.plan.skips(paths.join(path, part.label))}
        fits = [self._fits(live, found, key, part, old.get(key), path) for key, part in wanted.items()]
        if all(fits) and (wanted or not saved):  # half a slot would be worse than a fresh one
            cells = {key: Cell(old.get(key, ABSENT)) for key in saved}
            for key, part in wanted.items():
                self._moment(cells[key], part.child, paths.join(path, part.label))
            slot = state[live.id] = Cell()
            self.plan.steps.append(lambda: setattr(slot, "value", assemble({}, cells)))

    def _fits(self, live: _Live, found: _Saved, key: Any, step: Step, old: Any, path: str) -> bool:
        tensor = self.plan.tensor_at(step.child)
        if tensor is None:
            return True
        shape, expected = self.plan.source.manifest.view(tensor[1]).shape, tuple(live.parameter.shape)
        if found.record:
            fits = shape != found.record.shape or shape == expected or key == "step"
        elif torch_modules.is_tensor(old):
            fits = shape == (expected := tuple(old.shape))
        else:
            own = type(self.pending.state_dict.owner).__module__.startswith("torch.optim")
            fits = not (own and key in _SHAPED_LIKE_PARAMETER) or shape == expected
        if not fits:
            name = place(live.paths[0]) if live.paths else f"number {live.id}"
            problem = f"has the shape {shape}, and the parameter {name} needs {expected}"
            self.matcher.report.differ(paths.join(path, step.label), problem)
        return fits

    def _moment(self, cell: Cell, node: int, path: str) -> None:
        """Into the moment that the optimizer has, if that is of the right kind, so as to need no second one."""
        tensor, found = self.plan.tensor_at(node), dense(cell.value)
        if tensor is None:
            self.plan.take(cell, node, path, bound=True)
            return
        view, asked = self.plan.source.manifest.view(tensor[1]), self.plan.options.dtype
        dtype = dtypes.lookup(view.dtype)
        cast = self.matcher.cast_for(dtype, asked) if asked and view.shape else None
        if found and (found[1].shape, found[1].dtype) == (view.shape, cast or dtype) and found[1].node.device != "meta":
            self.plan.fills.add(Fill(path, cell.value, *found, tensor[1], cast))
        else:
            self.plan.take(cell, node, path, bound=True, want=Want(arrays.adapter("torch"), cast))

    def _groups(self, saved: list[dict[Any, Step]], pairs: list[tuple[_Live, _Saved]]) -> Call[list[dict[Any, Cell]]]:
        report, groups = self.matcher.report, self.live["param_groups"]
        settings = [{key: Cell(value) for key, value in group.items()} for group in groups]
        if self._skips(self.groups_path):
            return settings
        if len(saved) != len(groups):
            report.differ(
                self.groups_path, f"has {len(saved)} groups in the checkpoint, and {len(groups)} in the target"
            )
            return settings
        moved = {live.group: (live, found) for live, found in pairs if live.group != found.group}
        for number, (group, steps) in enumerate(zip(groups, saved, strict=True)):
            path = paths.join(self.groups_path, str(number))
            if self._skips(path):
                continue
            if number in moved:
                live, found = moved[number]
                report.differ(path, f"has the parameter {place(live.paths[0])}, which was saved in group {found.group}")
                continue
            own = {key: value for key, value in group.items() if key not in _OWN_KEYS}
            theirs = {key: step for key, step in steps.items() if key not in _OWN_KEYS}
            settings[number].update((yield self.matcher.children(own, theirs, path, Mode.STATE)))
        return settings

    def _load(self, state: dict[Any, Cell], settings: list[dict[Any, Cell]], extras: dict[Any, Cell]) -> None:
        slots, groups = assemble({}, state), [assemble({}, cells) for cells in settings]
        self.pending.state_dict.load(
            assemble(self.live, {"state": Cell(slots), "param_groups": Cell(groups), **extras})
        )
        loaded = self.pending.state_dict.owner.state
        for group, parameters in zip(groups, self.pending.parameters, strict=True):
            for slot, parameter in zip(group["params"], parameters, strict=True):
                if slot in slots and parameter in loaded:
                    loaded[parameter] = _uncast(loaded[parameter], slots[slot])


def _uncast(loaded: Any, saved: Any) -> Any:
    """Undo what torch's load does to a slot, which casts its tensors and garbles its text."""
    if torch_modules.is_tensor(loaded) and torch_modules.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(loaded) is dict and isinstance(saved, dict):
        # A step count is torch's to convert: its fused kernels take only float32.
        return {
            key: _uncast(value, saved[key]) if key in saved and key != "step" else value
            for key, value in loaded.items()
        }
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
