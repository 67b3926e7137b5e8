"""What a restore will do, gathered while the target is still untouched."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import quote
from tensorkeep.format import paths
from tensorkeep.format.manifest import Composite, Tensor
from tensorkeep.restoring.fills import Fills
from tensorkeep.restoring.report import Report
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


@dataclass(slots=True)
class _Wanted:
    cell: Cell
    node: int
    path: str | None
    bound: bool  # for a `load_state_dict`, or for a place where only the real thing will do
    fault: Callable[[Any], str | None] | None


class Plan:
    def __init__(self, source: Source, selection: Selection, options: Options, skip: Globs, *, renamed: bool) -> None:
        self.source = source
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
        self._wanted: list[_Wanted] = []
        self._wants: dict[int, Want] = {}
        self._builder = Builder(source, self.nodes, selection.root, options)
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

    def peek(self, node: int) -> Any:
        """A small value that matching depends on, such as a key."""
        return self._builder.build([node])[0]

    def tensor_at(self, node: int) -> tuple[int, Tensor] | None:
        """The plain tensor that a node is, apart from any Python attributes."""
        found = self.nodes[node]
        if type(found) is Composite and found.kind == "attributes" and found.args:
            found = self.nodes[node := found.args[0]]
        return (node, found) if type(found) is Tensor else None

    def take(
        self,
        cell: Cell,
        node: int,
        path: str | None,
        *,
        bound: bool,
        want: Want | None = None,
        fault: Callable[[Any], str | None] | None = None,
    ) -> Cell:
        """Have a cell get a value that is built from the file, unless `fault` finds one in it."""
        kept: int | None = node
        if self.skip.patterns:
            kept = self.selection.rewrite(node, path, lambda leaf: None if self.skips_leaf(leaf, path) else leaf.path)
        if kept is not None:
            self._wanted.append(_Wanted(cell, kept, path, bound, fault))
            if want and (tensor := self.tensor_at(kept)):
                self._wants.setdefault(tensor[0], want)
        return cell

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

    def _has_names(self, root: int) -> bool:
        nodes = (self.nodes[visit.node] for visit in paths.walk(self.nodes, root))
        return any(type(node) is Composite and node.name for node in nodes)
