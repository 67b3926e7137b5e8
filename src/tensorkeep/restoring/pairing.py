"""Says which saved slot belongs to which of an optimizer's parameters.

torch goes by position, which swaps moments in silence when modules are declared in another order.
Here position is the last resort, after the parameter's path, its name and its values.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from tensorkeep.errors import place
from tensorkeep.format import paths
from tensorkeep.format.manifest import Slot
from tensorkeep.restoring import targets
from tensorkeep.restoring.match import Matcher, PendingOptimizer


class Live(NamedTuple):
    group: int
    id: int
    name: str | None  # from the group's `param_names`
    parameter: Any
    paths: list[str]  # where the target has it, outside the optimizer
    identities: list[Hashable]  # the saved tensors at those paths

    def __str__(self) -> str:
        label = self.paths[0] if self.paths else self.name
        return f"the parameter {place(label)}" if label else f"parameter number {self.id}"


class Saved(NamedTuple):
    group: int
    id: int
    name: str | None
    record: Slot | None
    identity: Hashable  # of its parameter; None if the checkpoint does not have that


Pairs: TypeAlias = list[tuple[Live, Saved]]


def pair(matcher: Matcher, pending: PendingOptimizer, saved_groups: list[dict[str, Any]]) -> Pairs:
    """`saved_groups` have `params`, and may have `param_names`. What finds no partner is reported."""
    saved = _saved_slots(matcher, pending, saved_groups)
    by_identity = {one.identity: one for one in saved if one.identity}
    pairs, unpaired = [], []
    for one in _live_parameters(matcher, pending):
        found = next((by_identity[identity] for identity in one.identities if identity in by_identity), None)
        if found:
            pairs.append((one, found))
        else:
            unpaired.append(one)
    taken = {found.id for _, found in pairs}
    left = [one for one in saved if one.id not in taken]
    rest = _pair_without_paths(matcher, pending, unpaired, left)
    if rest is None:
        _report(matcher, pending.node, paths.join(pending.path, "state"), unpaired, left)
    return pairs + (rest or [])


def _members(groups: list[dict[str, Any]]) -> list[tuple[int, int, str | None]]:
    found = []
    for number, group in enumerate(groups):
        names = group.get("param_names")
        if not isinstance(names, list) or len(names) != len(group["params"]) or not all(type(n) is str for n in names):
            names = [None] * len(group["params"])
        found += [(number, slot, name) for slot, name in zip(group["params"], names, strict=True)]
    return found


def _live_parameters(matcher: Matcher, pending: PendingOptimizer) -> list[Live]:
    tree, found = matcher.saved, []
    parameters = [parameter for group in pending.parameters for parameter in group]
    for member, parameter in zip(_members(pending.state_dict.state["param_groups"]), parameters, strict=True):
        where = matcher.leaves.locations.get(targets.locator(parameter), [])
        # A skipped parameter was matched with no node, but its path still says which it is.
        nodes = [tree.tensors_by_path.get(one.path) if one.node is None else one.node for one in where]
        found.append(Live(*member, parameter, [one.path for one in where], list(map(tree.identity, nodes))))
    return found


def _saved_slots(matcher: Matcher, pending: PendingOptimizer, groups: list[dict[str, Any]]) -> list[Saved]:
    node, members = matcher.plan.selection.origins.get(pending.node, pending.node), _members(groups)
    optimizers = matcher.plan.source.manifest.optimizers
    records = next((one.slots for one in optimizers if one.node == node and len(one.slots) == len(members)), None)
    if records is None:
        return [Saved(*member, None, None) for member in members]
    return [
        Saved(*member, one, matcher.saved.identity(one.parameter)) for member, one in zip(members, records, strict=True)
    ]


def _pair_without_paths(
    matcher: Matcher, pending: PendingOptimizer, live: list[Live], saved: list[Saved]
) -> Pairs | None:
    """For parameters that one side or the other has nowhere but in the optimizer."""
    if any(one.paths for one in live) and any(one.identity for one in saved):
        # Some are known on both sides to have no partner. The others keep their places.
        pairs = _zip_by(live, saved, lambda one: 0, lambda one: 0)
        return pairs if pairs and not any(one.paths and found.identity for one, found in pairs) else None

    def live_values(one: Live) -> Hashable:
        found = targets.dense(one.parameter)
        return found[1].digest() if found and found[1].node.device != "meta" else None

    def saved_values(one: Saved) -> Hashable:
        node = one.record.parameter if one.record else None
        return None if node is None else matcher.saved.fingerprint(node)

    # Values tell when the model has been restored already, by an earlier call.
    pairs = _zip_by(live, saved, lambda one: one.name, lambda one: one.name)
    pairs = pairs or _zip_by(live, saved, live_values, saved_values)
    if pairs is None and matcher.reordered and any(one.paths for one in live):
        matcher.plan.cautions.append(
            f"{place(pending.path or '')} was matched by position, but the model lists its parameters in "
            "another order than the saved one, so they may have each other's moments. Save the optimizer "
            "itself beside its model, and not its state_dict()."
        )
    return pairs or _zip_by(live, saved, lambda one: one.group, lambda one: one.group)


def _zip_by(
    live: list[Live], saved: list[Saved], live_key: Callable[[Live], Hashable], saved_key: Callable[[Saved], Hashable]
) -> Pairs | None:
    """Pair those with equal keys in their order, if that leaves none over."""
    waiting = defaultdict(list)
    for found in reversed(saved):
        waiting[saved_key(found)].append(found)
    if None in waiting or len(live) != len(saved):
        return None
    pairs = []
    for one in live:
        if not (candidates := waiting[live_key(one)]):
            return None
        pairs.append((one, candidates.pop()))
    return pairs


def _report(matcher: Matcher, node: int, state_path: str, live: list[Live], saved: list[Saved]) -> None:
    plan, tree = matcher.plan, matcher.saved
    for one in live:
        if not any(map(plan.skips_under, [state_path, *one.paths])):
            plan.report.differ(state_path, f"has no slot in the checkpoint for {one}")
    owners = {tree.identity(at): path for path, at in tree.tensors_by_path.items()} if saved else {}
    for found in saved:
        path, owner = paths.join(state_path, str(found.id)), owners.get(found.identity)
        dropped = plan.renamed and found.identity and owner is None
        if not (dropped or plan.skips_under(path) or (owner and plan.skips_under(owner))):
            of = f"the parameter {place(owner)}" if owner else "a parameter"
            plan.report.unclaimed[path] = f"belongs to {of} that the target's optimizer lacks"
            if not found.identity or plan.is_own(node):
                plan.report.own.add(path)
