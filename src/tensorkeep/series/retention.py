"""Which steps a series keeps. Order is by step, never by time, and the newest is always among them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Best(NamedTuple):
    metric: str
    mode: str
    number: int

    def ranked(self, steps: Sequence[int], value_at: Callable[[int], float]) -> list[int]:
        """The best first. NaN has no rank, and of equal values the earlier is the better."""
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * value_at(step), step) for step in steps)
        return [step for _, step in sorted(score for score in scores if not math.isnan(score[0]))]


class Retention:
    def __init__(self, last: int | None, every: int | None, best: Sequence[Any] | None) -> None:
        self._last = None if last is None else _count("keep_last", last)
        self._every = None if every is None else _count("keep_every", every)
        self.best = None if best is None else _best(best)
        self.keeps_all = last is None and every is None and best is None

    def kept(self, steps: Sequence[int], value_at: Callable[[int], float]) -> set[int]:
        if self.keeps_all:
            return set(steps)
        kept = set(steps[-(self._last or 1) :])
        if self._every:
            kept.update(step for step in steps if step % self._every == 0)
        if self.best:
            kept.update(self.best.ranked(steps, value_at)[: self.best.number])
        return kept


def _count(option: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{option} must be a whole number, not {given!r}")
    if given < 1:
        raise ValueError(f"{option} must be 1 or more, not {given!r}")
    return operator.index(given)


def _best(given: Any) -> Best:
    usual = isinstance(given, (tuple, list)) and len(given) == 3 and isinstance(given[0], str)
    if not usual or given[1] not in ("min", "max"):
        raise ValueError(f'keep_best must be (metric, "min" or "max", how many), such as ("loss", "min", 1): {given!r}')
    return Best(given[0], given[1], _count("the last part of keep_best", given[2]))
