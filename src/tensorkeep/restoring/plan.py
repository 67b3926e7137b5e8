"""What a restore will do, gathered while the target is still untouched."""

import copy
import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep.dtypes import DType
from tensorkeep.errors import quote
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS, PER_RANK, Composite
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Fills
from tensorkeep.restoring.report import Report
from tensorkeep.restoring.saved import SavedTree
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder, Options
from tensorkeep.tree.loading import Want
from tensorkeep.tree.patterns import Globs
from tensorkeep.tree.selection import Leaf, Selection

ABSENT: Any = object()


class Mode(enum.Enum):
    """Whose containers are being matched."""

    PLAIN = enum.auto()  # the caller's: filled in place, and held to their keys
    MODULE = enum.auto()  # a torch module's state dict: held to its keys, and its tensors filled in place
    STATE = enum.auto()  # another object's state dict, which may lack what the object has not made yet
    INNER = enum.auto()  # within a state dict


@dataclass(slots=True)
class Cell:
    """What ends up at one place of the target. It starts as what is there."""

    value: Any = ABSENT


def put(mapping: dict[Any, Any], cells: dict[Any, Cell]) -> None:
    for key, cell in cells.items():
        if cell.value is not ABSENT:
            mapping[key] = cell.value


def put_items(cell: Cell, cells: Sequence[Cell], *, in_place: bool) -> None:
    target, items = cell.value, [child.value for child in cells]
    if in_place and not isinstance(target, tuple):
        target.clear()
        target.extend(items)
    elif not in_place or any(new is not old for new, old in zip(items, target, strict=True)):
        cell.value = targets.rebuild(target, items)


def assemble(model: Any, cells: dict[Any, Cell]) -> Any:
    """A new mapping of the model's type: an object's own containers are never changed behind its back."""
    made = copy.copy(model)
    mapping = targets.mapping_of(made)
    assert mapping is not None
    mapping.clear()
    put(mapping, cells)
    return made


@dataclass(slots=True)
class _Wanted:
    cell: Cell
    node: int
    path: str | None
    bound: bool  # for a `load_state_dict`, or for a place where only the real thing will do
    fault: Callable[[Any], str | None] | None


class Plan:
    def __init__(
        self, source: Source, selection: Selection, options: Options, skip: Globs, *, renamed: bool, ranks: int
    ) -> None:
        self.source = source
        self.ranks = ranks  # how many are restoring
        self.selection = selection
        self.nodes = selection.nodes
        self.options = options
        self.skip = skip
        self.renamed = renamed
        self.report = Report(suggest=not renamed)
        self.fills = Fills(source)
        self.steps: list[Callable[[], object]] = []  # children before their parents
        self.last_steps: list[Callable[[], object]] = []
        self.cautions: list[str] = []
        self.extras: dict[str, dict[str, Cell]] = {}  # saved keys that an object's state dict lacks, by its path
        self._wanted: list[_Wanted] = []
        self._wants: dict[int, Want] = {}
        self._builder = Builder(source, self.nodes, selection.root, options)
        self.saved = SavedTree(source, selection, self._builder)
        self._opaque_delivered = False

    def skips(self, path: str | None, *, container: bool = False) -> bool:
        """Whether `skip` covers a path or, for a container, all that could be in it."""
        if not self.skip.patterns or path is None:
            return False
        return self.skip.match(path) | (container and self.skip.match(f"{path}/"))

    def skips_leaf(self, leaf: Leaf, under: str | None) -> bool:
        found, path = self.skips(leaf.path), under
        for step in leaf.trail[:-1] if self.skip.patterns else ():
            found |= self.skips(path := paths.join(path, step.label), container=True)
        return found

    def skips_under(self, path: str) -> bool:
        """Whether `skip` covers a path, or a container on the way to it."""
        ends = [at for at, character in enumerate(path) if character == "/"] if self.skip.patterns else []
        return any(self.skips(path[:end], container=True) for end in [*ends, len(path)])

    def leaves_out(self, node: int, path: str | None) -> bool:
        """Whether some part of a saved value is skipped, or was dropped by a renaming."""
        if not self.skip.patterns and not self.renamed:
            return False
        leaves = self.selection.leaves(node, path)
        return any(leaf.node == self.selection.omitted or self.skips_leaf(leaf, path) for leaf in leaves)

    def is_own(self, node: int) -> bool:
        """Whether a node is, or lies within, what one rank saved for itself."""
        return self.source.own_values.first <= self.selection.origins.get(node, node) < len(self.source.manifest.nodes)

    def other_world(self, node: int, *, wants_own: bool) -> str | None:
        """Why a node will not do, if what ranks saved for themselves is to go to another number of ranks."""
        saved = self.source.ranks
        is_marked = self.selection.origins.get(node, node) in self.source.own_values.marked
        if saved != self.ranks and (self.saved.kind(node) == PER_RANK or (wants_own and (is_marked or self.ranks > 1))):
            return f"differs from rank to rank, and was saved by {saved} while {self.ranks} would restore it"
        return None

    def cast_for(self, saved: DType, live: DType) -> DType | None:
        """The cast that the caller asked for, if it is the one that would make a tensor fit."""
        return live if saved != live and live == self.options.dtype and saved.is_wide_float else None

    def take(
        self,
        cell: Cell,
        node: int,
        path: str | None,
        *,
        bound: bool = True,
        want: Want | None = None,
        fault: Callable[[Any], str | None] | None = None,
    ) -> Cell:
        """Have a cell get a value that is built from the file, unless `fault` finds one in it."""
        if self.skips(path, container=self.saved.kind(node) in CONTAINERS):
            return cell
        kept: int | None = node
        if self.skip.patterns:
            kept = self.selection.rewrite(node, path, lambda leaf: None if self.skips_leaf(leaf, path) else leaf.path)
        if kept is None:
            return cell
        if self._skips_inside_object(kept, path) or (cell.value is not ABSENT and self.leaves_out(node, path)):
            self.report.differ(path, "can only be restored as a whole, and a part of it is to be left out")
            return cell
        self._wanted.append(_Wanted(cell, kept, path, bound, fault))
        if want:
            self._wants.setdefault(self.saved.undressed(kept), want)
        return cell

    def withdraw(self, cells: Iterable[Cell]) -> None:
        """Undo `take`."""
        withdrawn = {*map(id, cells)}
        self._wanted = [one for one in self._wanted if id(one.cell) not in withdrawn]

    def build_values(self, *, read: bool) -> None:
        """Without `read`, only to complete the report, which then takes no value that is mere data."""
        wanted = self._wanted
        if not read:
            wanted = [one for one in wanted if one.fault or (one.bound and self._has_names(one.node))]
        values = self._builder.build([one.node for one in wanted], self._wants)
        for one, value in zip(wanted, values, strict=True):
            names = self._builder.opaque_names(one.node)
            if names and one.bound:
                allow = ", ".join(map(quote, names))
                self.report.differ(
                    one.path, f"holds objects that were not built; if you trust them, pass allow=[{allow}]"
                )
            elif one.fault and (fault := one.fault(value)):
                self.report.differ(one.path, fault)
            else:
                one.cell.value = value
                self._opaque_delivered |= bool(names)

    def apply(self) -> None:
        for step in self.steps + self.last_steps:
            step()

    def warn_of_opaque(self) -> None:
        if self._opaque_delivered:
            self._builder.warn_of_opaque()

    def _skips_inside_object(self, node: int, path: str | None) -> bool:
        leaves = self.selection.leaves(node, path) if self.skip.patterns else ()
        return any(self.skips(visit.path) for leaf in leaves for visit in self.selection.inside(leaf, path))

    def _has_names(self, root: int) -> bool:
        nodes = (self.nodes[visit.node] for visit in paths.walk(self.nodes, root))
        return any(type(node) is Composite and node.name for node in nodes)
