"""Compares two checkpoints of any formats, path by path, in little memory and with no framework.

What counts is what is at each path: types, dtypes, shapes and values. What does not is how it is held: the order
of keys, nesting against flat names, strides, ties, devices, frameworks and metadata.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorkeep import dtypes
from tensorkeep.comparing import numbers
from tensorkeep.comparing.listing import Entry, Listing
from tensorkeep.comparing.numbers import Gap, Tolerance
from tensorkeep.errors import LimitError, naming
from tensorkeep.format import paths
from tensorkeep.format.manifest import Blob, Composite, View
from tensorkeep.locations import Location, Place
from tensorkeep.transfer import workers
from tensorkeep.transfer.progress import Meter, Progress, metering
from tensorkeep.tree import ranges, summary

_AT_ONCE = 1 << 17  # elements, whose float64 copies then stay in the CPU's cache
_MOST_THREADS = 8


class Difference(NamedTuple):
    path: str
    change: str  # "added", "removed", or what has changed: "type", "key", "shape", "dtype" or "value"
    before: str | None
    after: str | None
    gap: Gap | None = None


class Comparison(NamedTuple):
    differences: list[Difference]
    same: int  # values, those within the tolerance included
    within: Gap  # the maxima of those


def compare(
    first: Location,
    second: Location,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    subtree: str | None = None,
    only: list[str] | None = None,
    progress: Progress = None,
) -> Comparison:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise ValueError("a tolerance must be a finite number, and not negative")
    with ExitStack() as opened:
        sides = []
        for location in (first, second):
            place = Place(location, "read")
            with naming(place.name):
                source = opened.enter_context(closing(place.open(None, hold=True)))
                if subtree is None and only is None:
                    source.check_length()
                sides.append(Listing(source, subtree, only))
        for glob, error in sides[0].unmatched.items():
            if glob in sides[1].unmatched:
                raise error
        with metering(progress, "comparing") as meter:
            return _Comparer(sides[0], sides[1], Tolerance(atol, rtol), ignore_dtype, meter).run()


class _Comparer:
    def __init__(self, old: Listing, new: Listing, tolerance: Tolerance, ignore_dtype: bool, meter: Meter) -> None:
        self._old, self._new = old, new
        self._tolerance = tolerance
        self._ignore_dtype = ignore_dtype
        self._meter = meter
        self._gaps: dict[tuple[Any, Any], Gap] = {}  # so that tied tensors are read once

    def run(self) -> Comparison:
        self._old.match_named_tuples(self._new)
        self._new.match_named_tuples(self._old)
        self._gather()
        if self._unpack():
            self._gather()
        pairs = list(self._pairs())
        runs = {(self._old.elements(a.node), self._new.elements(b.node)) for _, a, b in pairs if a and b}
        views = [(a[1], b[1]) for a, b in runs if a and b and a[1].shape == b[1].shape]
        sources = (self._old.source, self._new.source)
        ranges.check_passes(sources, (view for pair in views for view in ranges.as_stored(*pair)[0]))
        self._meter.expect(sum(_nbytes(a) for a, _ in views))
        differences, same, within = [], 0, Gap()
        for path, a, b in pairs:
            if a is None or b is None:
                differences += self._one_sided(path, a, b)
                continue
            change, gap = self._change(a, b)
            if change:
                differences.append(Difference(path, change, *self._texts(change, a, b), gap))
            elif not a.opened:
                same += 1
                within.add(gap or Gap())
        return Comparison(differences, same, within)

    def _gather(self) -> None:
        for repeat in (True, False):
            try:
                for side in (self._old, self._new):
                    with naming(side.source.name):
                        side.gather(repeat=repeat)
                return
            except LimitError:
                if not repeat:
                    raise

    def _unpack(self) -> bool:
        """A long list of numbers may be a blob on one side, and have a node for each number on the other."""
        found = False
        for _, a, b in self._pairs():
            for side, entry, other_side, other in ((self._old, a, self._new, b), (self._new, b, self._old, a)):
                node = other and other_side.nodes[other.node]
                if entry and type(side.nodes[entry.node]) is Blob and type(node) is Composite:
                    with naming(side.source.name):
                        side.unpack(entry.node, len(node.args + node.items))
                    found = True
        return found

    def _pairs(self) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        for path in {**self._old.entries, **self._new.entries}:
            old, new = self._old.entries.get(path, []), list(self._new.entries.get(path, []))
            # Where several keys spell one path, each goes with its own.
            routes = {entry.route for entry in old}
            for a in old:
                b = next((one for one in new if one.route == a.route), None)
                if b := b or next((one for one in new if one.route not in routes), None):
                    new.remove(b)
                yield path, a, b
            yield from ((path, None, b) for b in new)

    def _one_sided(self, path: str, a: Entry | None, b: Entry | None) -> list[Difference]:
        side, entry = (self._old, a) if a else (self._new, b)
        assert entry
        node = side.nodes[entry.node]
        if entry.opened and type(node) is Composite and not node.name and (node.keys or node.items or node.args):
            return []  # what it holds is reported, unless the other side has that under flat names
        text = side.text(entry.node)
        return [Difference(path, "removed", text, None) if a else Difference(path, "added", None, text)]

    def _change(self, a: Entry, b: Entry) -> tuple[str, Gap | None]:
        old, new = self._old, self._new
        if a.key is not None and b.key is not None and a.route != b.route and self._keys_differ(a.key, b.key):
            return "key", None
        one, other = old.elements(a.node), new.elements(b.node)
        x, y = summary.number_of(old.nodes, a.node), summary.number_of(new.nodes, b.node)
        if x is not None and y is not None:
            gap = numbers.between_values(x, y, self._tolerance)
            retyped = a.kind != b.kind or self._scalar_dtypes_differ(a, b)
            return "type" if retyped and not self._ignore_dtype else "value" if gap.differing else "", gap
        if a.kind != b.kind or a.opened != b.opened or a.echo != b.echo:
            return "type" if a.kind != b.kind else "value", None
        if one and other:
            if one[1].shape != other[1].shape:
                return "shape", None
            if (one, other) not in self._gaps:
                self._gaps[one, other] = self._measure(one, other)
            gap = self._gaps[one, other]
            retyped = one[1].dtype != other[1].dtype and not self._ignore_dtype
            return "dtype" if retyped else "value" if gap.differing else "", gap
        if a.opened or a.echo is not None:
            return "", None
        return "" if self._print(old, a.node) == self._print(new, b.node) else "value", None

    def _keys_differ(self, a: int, b: int) -> bool:
        """Two texts that end one path differ only in how it is nested, unless they are too long for it to spell."""
        if type(x := self._old.nodes[a]) is str and type(y := self._new.nodes[b]) is str:
            return x != y and paths.key_label(self._old.nodes, a, 0) != x
        flat = any(type(key) is str and "/" in key for key in (self._old.nodes[a], self._new.nodes[b]))
        return not flat and self._print(self._old, a) != self._print(self._new, b)

    def _scalar_dtypes_differ(self, a: Entry, b: Entry) -> bool:
        x, y = self._old.nodes[a.node], self._new.nodes[b.node]
        both = type(x) is Composite and type(y) is Composite
        return both and self._print(self._old, x.args[0]) != self._print(self._new, y.args[0])  # type: ignore[union-attr]

    def _print(self, side: Listing, index: int) -> bytes:
        with naming(side.source.name):
            return side.fingerprint(index)

    def _texts(self, change: str, a: Entry, b: Entry) -> tuple[str, str]:
        if change == "key" and a.key is not None and b.key is not None:
            return self._old.text(a.key), self._new.text(b.key)
        before, after = self._old.text(a.node), self._new.text(b.node)
        return (
            (a.kind, b.kind) if change == "type" and (before == after or (a.opened and b.opened)) else (before, after)
        )

    def _measure(self, one: tuple[int, View], other: tuple[int, View]) -> Gap:
        (a, b), repeats = ranges.as_stored(one[1], other[1])
        kinds, length = (dtypes.lookup(a.dtype), dtypes.lookup(b.dtype)), ranges.block_length(a, b)
        total = Gap(math.prod(one[1].shape))
        if not (kinds[0].itemsize and kinds[1].itemsize):
            total.differing = total.elements if kinds[0] != kinds[1] else 0
            return total
        for x, y in zip(_blocks(self._old, one[0], a, length), _blocks(self._new, other[0], b, length), strict=True):
            parts = [(x[at : at + _AT_ONCE], y[at : at + _AT_ONCE]) for at in range(0, len(x), _AT_ONCE)]
            threads = min(workers.cores(), _MOST_THREADS, len(parts) // 2)
            workers.run(
                parts,
                lambda part: numbers.between_elements(*part, kinds, self._tolerance),
                total.add,
                threads=threads,
                ahead=2 * threads,
            )
            self._meter.advance(x.nbytes * repeats)
        total.differing, total.not_finite = total.differing * repeats, total.not_finite * repeats
        return total


def _blocks(side: Listing, stored: int, view: View, length: int) -> Iterator[NDArray[Any]]:
    with naming(side.source.name):
        yield from ranges.blocks(side.source, stored, view, length)


def _nbytes(view: View) -> int:
    return math.prod(view.shape) * dtypes.lookup(view.dtype).itemsize
