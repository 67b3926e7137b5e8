"""A tree as tensors by name, for the formats that hold nothing else. All that is left behind is named."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tensorkeep.converting.choice import Choice, cannot_hold, some
from tensorkeep.converting.streamed import Streamed
from tensorkeep.errors import quote
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS, Composite, Tensor
from tensorkeep.tree import objects, summary, table
from tensorkeep.tree.selection import Leaf


class Target(NamedTuple):
    format: str
    root_name: str  # for a checkpoint that is one tensor
    objection: Callable[[str, Streamed], str | None]  # why it cannot hold an array under a name
    suffix: str = ""  # of the members of an archive


class Flat(NamedTuple):
    entries: dict[str, Streamed]
    ties: dict[str, str]  # from each later name of a tensor to its first


def flatten(choice: Choice, target: Target, *, tensors_only: bool | None = None) -> Flat:
    """With `tensors_only`, other values are left out with a note, and objects give up their tensors.

    None is for a caller that has no such option.
    """
    found, problems, dropped = Flat({}, {}), [], []
    first_names: dict[Hashable, str] = {}
    attributed: dict[int, str] = {}
    cure = "Choose the tensors with subtree= or only=, or another format."
    for path, index, is_spelled in _leaves(choice, attributed, bool(tensors_only)):
        name = target.root_name if path is None else path
        if index not in choice.arrays:
            if tensors_only and not _holds_tensor(choice, index):
                dropped.append(path or "")
            else:
                problems.append((path or "", summary.type_of(choice.nodes[index])))
                if tensors_only is False:
                    cure = "Take the tensors with tensors_only=, or choose them with subtree= or only=."
            continue
        array = choice.arrays[index]
        if name in found.entries:
            problems.append((name, "two different keys spell this name"))
        elif not is_spelled:
            problems.append((name, "the path is too long for a name, or has a key that is an object"))
        elif not paths.is_utf8(name):
            problems.append((name, "the name is not valid Unicode"))
        elif objection := target.objection(name, array):
            problems.append((name, objection))
        found.entries[name] = array
        if array.nbytes and first_names.setdefault(array.geometry, name) != name:
            found.ties[name] = first_names[array.geometry]
    if target.suffix:  # a key that ends in it would find the member of the key that does not
        stems = ((name, name.removesuffix(target.suffix)) for name in found.entries)
        problems += [
            (name, f"it reads as {quote(stem)}") for name, stem in stems if stem != name and stem in found.entries
        ]
    if problems:
        raise cannot_hold(target.format, problems, cure)
    if dropped:
        choice.notes.append(f"left out, as they are not tensors: {some(dropped, 50)}.")
    if attributed:
        places = some(list(attributed.values()))
        choice.notes.append(
            f"{target.format} has no place for Python attributes, such as _metadata, and so lacks those of {places}."
        )
    return found


def note_copies(choice: Choice, flat: Flat, format: str) -> None:
    if flat.ties:
        name, first = next(iter(flat.ties.items()))
        more = f", and likewise {len(flat.ties) - 1:,} more" if len(flat.ties) > 1 else ""
        choice.notes.append(f"{format} has no ties, so {quote(name)} is a copy of {quote(first)}{more}.")


def _leaves(choice: Choice, attributed: dict[int, str], open_objects: bool) -> Iterator[tuple[str | None, int, bool]]:
    nodes, selection = choice.nodes, choice.selection
    for leaf in selection.leaves(choice.root, None):
        node = nodes[leaf.node]
        if leaf.node == selection.omitted or (not leaf.trail and selection.steps(leaf.node) == []):
            continue
        for depth, step in enumerate(leaf.trail):
            if step.container is not None and getattr(nodes[step.container], "state", None) is not None:
                attributed.setdefault(step.container, "/".join(above.label for above in leaf.trail[:depth]))
        if type(node) is Composite and node.kind == "attributes" and node.args:
            attributed.setdefault(leaf.node, leaf.path)
            yield leaf.path if leaf.trail else None, node.args[0], _is_spelled(leaf)
        elif open_objects and getattr(node, "kind", "") in objects.NAMED_KINDS and _holds_tensor(choice, leaf.node):
            yield from ((path, index, _is_spelled(leaf)) for path, index in _inside(choice, leaf))
        else:
            yield leaf.path if leaf.trail else None, leaf.node, _is_spelled(leaf)


def _is_spelled(leaf: Leaf) -> bool:
    """Whether its path has all of its keys in it, and no stand-in for one."""
    return leaf.path == "/".join(step.label for step in leaf.trail) and all(
        step.label == step.key if isinstance(step.key, str) else not step.label.startswith("<key ")
        for step in leaf.trail
    )


def _inside(choice: Choice, leaf: Leaf) -> Iterator[tuple[str, int]]:
    for visit in choice.selection.inside(leaf, None):
        node = choice.nodes[visit.node]
        # Any other composite is looked into. One that stands for a tensor would lose its meaning that way.
        if type(node) is not Composite or table.framework_of(node.kind):
            yield visit.path, visit.node


def _holds_tensor(choice: Choice, index: int) -> bool:
    node = choice.nodes[index]
    if type(node) is not Composite or node.kind in CONTAINERS:  # as a leaf, it is empty or closes a cycle
        return False
    return any(type(choice.nodes[visit.node]) is Tensor for visit in paths.walk(choice.nodes, index))
