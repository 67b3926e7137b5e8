"""Every difference between a target and a checkpoint, told at once."""

from collections.abc import Iterator
from itertools import takewhile

from tensorkeep.errors import place

_MOST_TRIED = 200
_SEPARATORS = "/."


class Report:
    def __init__(self, *, suggest: bool) -> None:
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.matched: list[str] = []
        self.unclaimed: dict[str, str] = {}  # optimizer slots that no parameter has taken, and what to say of each
        self.own: set[str] = set()  # those of these and of the unexpected paths that no other rank could take
        self._differences: list[str] = []
        self._suggest = suggest

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.unclaimed or self._differences)

    def differ(self, path: str | None, problem: str) -> None:
        self._differences.append(f"{place(path or '')} {problem}")

    def left_over(self) -> list[str]:
        """The saved paths that this rank has no place for, and another might."""
        return [path for path in (*self.unexpected, *self.unclaimed) if path not in self.own]

    def excuse_all_but(self, paths: set[str]) -> None:
        kept = paths | self.own
        self.unexpected = [path for path in self.unexpected if path in kept]
        self.unclaimed = {path: problem for path, problem in self.unclaimed.items() if path in kept}

    def refusal(self) -> str:
        return (
            f"the target does not fit the checkpoint, and has not been changed:{self._lines()}\n"
            "Leave paths out with skip=[...], or pass strict=False to restore what fits."
        )

    def notice(self) -> str:
        return f"these did not fit, and were not restored:{self._lines()}"

    def _lines(self) -> str:
        lines = [f"{place(path)} is missing from the checkpoint" for path in self.missing]
        lines += [f"{place(path)} is unexpected: the target has no place for it" for path in self.unexpected]
        lines += [f"{place(path)} {problem}" for path, problem in self.unclaimed.items()]
        text = "".join(f"\n  {line}" for line in lines + self._differences)
        cure = next(self._renames(), None) if self._suggest and self.missing and self.unexpected else None
        return f"{text}\nThe paths would match with rename={cure!r}." if cure else text

    def _renames(self) -> Iterator[dict[str, str]]:
        """Single prefixes that send what is unexpected to what is missing, and move nothing else."""
        first, wanted = self.unexpected[0], set(self.missing)
        tails = {path: _common_tail(first, path) for path in self.missing}
        for path in sorted(tails, key=lambda path: -tails[path])[:_MOST_TRIED]:
            for tail in range(tails[path], -1, -1):  # the shortest prefix first
                old, new = first[: len(first) - tail], path[: len(path) - tail]
                if tail and not all(not prefix or prefix[-1] in _SEPARATORS for prefix in (old, new)):
                    continue
                moved = (new + saved[len(old) :] if saved.startswith(old) else None for saved in self.unexpected)
                cures = all(one in wanted for one in moved) and len(self.unexpected) == len(wanted)
                if cures and not any(saved.startswith(old) for saved in self.matched):
                    yield {old: new}


def _common_tail(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(one), reversed(other))))
