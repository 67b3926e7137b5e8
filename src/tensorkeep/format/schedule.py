"""The order in which a table of nodes can be built: everything is made before it is needed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkeep import trampoline
from tensorkeep.errors import LimitError
from tensorkeep.format import limits
from tensorkeep.format.manifest import Composite, Node


class Schedule(NamedTuple):
    leaves: list[int]  # the nodes that refer to no other
    steps: list[tuple[int, bool]]  # a composite node, and whether to fill it (or else to make it)


class CircularError(Exception):
    """A node is needed to make itself. The argument is its index."""


def schedule(nodes: Sequence[Node], roots: Iterable[int]) -> Schedule:
    """Plan all that `roots` reach. Outside a cycle, a value is complete before it is used."""
    planner = _Planner(nodes)
    trampoline.run(planner.visit(roots, 0))
    return planner.schedule


def too_deep() -> LimitError:
    return LimitError(f"the tree is nested more than {limits.NESTING:,} levels deep. Flatten it.")


class _Planner:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.schedule = Schedule([], [])
        self.heights: dict[int, int] = {}
        self.made: dict[int, bool] = {}  # False while its arguments are being made

    def visit(self, indices: Iterable[int], depth: int) -> trampoline.Call[int]:
        """Complete each of `indices`, and return the greatest height among them."""
        tallest, heights = 0, self.heights
        for index in indices:
            if index not in heights:
                heights[index] = 0
                node = self.nodes[index]
                if type(node) is not Composite:
                    self.schedule.leaves.append(index)
                    continue
                if depth >= limits.NESTING:
                    raise too_deep()
                heights[index] = yield self._complete(index, node, depth + 1)
            tallest = heights[index] if heights[index] > tallest else tallest
        if depth + tallest > limits.NESTING:
            raise too_deep()
        return tallest

    def _complete(self, index: int, node: Composite, depth: int) -> trampoline.Call[int]:
        held = node.held()
        height: int = yield self.visit(node.args + held, depth)
        yield self._make((index, *held))
        if held:
            self.schedule.steps.append((index, True))
        return height + 1

    def _make(self, indices: Iterable[int]) -> trampoline.Call[None]:
        for index in indices:
            node = self.nodes[index]
            if type(node) is not Composite or self.made.get(index):
                continue
            if index in self.made:
                raise CircularError(index)
            self.made[index] = False
            if node.args:
                yield self._make(node.args)
            self.made[index] = True
            self.schedule.steps.append((index, False))
