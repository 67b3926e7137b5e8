"""The steps in a series' root. Each is an ordinary checkpoint folder, and exists once it has its manifest."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tensorkeep.arrays import scattered
from tensorkeep.arrays.base import UnstorableError
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.native import folder, index
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import Store


class Record(msgspec.Struct, omit_defaults=True):
    """What a step keeps beside its state."""

    metrics: dict[str, float | str] = {}  # as text where JSON has no such number
    sizes: list[tuple[int, dict[str, int]]] = []  # for `growth`: at this step and the last few, by path
    warned: list[str] = []  # the paths whose growth has been told

    def metric(self, name: str) -> float:
        """NaN if it has none."""
        return float(self.metrics.get(name, math.nan))


class Listing(NamedTuple):
    committed: list[int]  # ascending
    lost: list[int]  # data files, with neither a manifest nor a sign of a save that did not finish
    unfinished: list[int]


def recordable(metrics: Mapping[str, Any] | None) -> dict[str, float | str]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}")
    found: dict[str, float | str] = {}
    for name, value in (metrics or {}).items():
        if _is_one_ranks_share(value):
            raise TypeError(f"this rank has only a part of the metric {name!r}. Call full_tensor() on it first.")
        try:
            name.encode()
            number = (value.detach() if hasattr(value, "detach") else value).__float__()
        except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(f"metrics must map strings to single numbers, and {name!r} does not") from None
        found[str.__str__(name)] = number if math.isfinite(number) else repr(number)
    return found


def _is_one_ranks_share(value: Any) -> bool:
    """As the sum or the mean of a sharded tensor is, whose `float` gives this rank's term without a word."""
    try:
        shared = scattered.describe(value)
    except UnstorableError:
        return True
    return shared is not None and shared.whole() is None


class Steps:
    def __init__(self, root: Store) -> None:
        self.root = root

    def store(self, step: int) -> Store:
        return self.root.child(folder.step_name(step))

    def listing(self) -> Listing:
        names = _names(self.root, FileNotFoundError)
        if MANIFEST in names:
            raise FormatError("this is one checkpoint, not a series. For a step, give the folder that it lies in.")
        found = Listing([], [], [])
        steps = sorted(step for step in map(folder.step_of, names) if step is not None)
        within = self.root.names_within([*map(folder.step_name, steps)])
        for step in steps:
            store, inside = self.store(step), within[folder.step_name(step)]
            if MANIFEST in inside:
                found.committed.append(step)
            elif any(map(folder.data_token, inside)) and not any(store.draft_token(MANIFEST, n) for n in inside):
                found.lost.append(step)
            else:
                found.unfinished.append(step)
        return found

    def record(self, step: int) -> Record:
        """Raises `CorruptError` if the step's manifest is damaged."""
        text = index.header_of(self.store(step), MANIFEST).step
        try:
            record = msgspec.json.decode(text or "{}", type=Record)
            list(map(record.metric, record.metrics))
        except (ValueError, RecursionError):
            raise CorruptError("the step's metrics cannot be read. Use another copy of the checkpoint.") from None
        return record

    def discard(self, step: int) -> None:
        """The manifest goes first and a draft last, so that what a crash leaves is never taken for a step.

        Files that are not ours stay, and so does what a link in the root leads to.
        """
        name, store = folder.step_name(step), self.store(step)
        if self.root.detach(name):
            self.root.sync()
            return
        names = _names(store, FileNotFoundError, NotADirectoryError)
        drafts = [file for file in names if store.draft_token(MANIFEST, file)]
        for group in ({MANIFEST} & {*names}, [*filter(folder.data_token, names)]):
            for file in group:
                store.remove(file)
            if group:
                store.sync()
        for file in drafts:
            store.remove(file)
        with suppress(FileNotFoundError, NotADirectoryError):
            self.root.remove_child(name)


def _names(store: Store, *absent: type[OSError]) -> list[str]:
    try:
        return store.names()
    except absent:
        return []
