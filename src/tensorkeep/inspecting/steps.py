"""The steps of a series: their sizes, their metrics and their soundness. A file that steps share counts once."""

from collections.abc import Hashable
from contextlib import closing, suppress
from typing import NamedTuple

from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.locations import Place
from tensorkeep.native import folder, reader
from tensorkeep.series.steps import Steps
from tensorkeep.stores.base import Store
from tensorkeep.transfer.source import Source

LOST = f"its {folder.MANIFEST} is missing."


class StepInfo(NamedTuple):
    step: int
    path: str
    nbytes: int | None = None  # of its tensors and large values
    stored_bytes: int | None = None  # of its files
    new_bytes: int | None = None  # of those that no earlier step has
    metrics: dict[str, float] = {}  # noqa: RUF012
    damage: str | None = None


class Root:
    def __init__(self, place: Place) -> None:
        self.name = place.name
        self._steps = Steps(place.folder())
        self.listing = self._steps.listing()

    def path(self, step: int) -> str:
        return f"{self.name.rstrip('/')}/{folder.step_name(step)}"

    def stamps(self, step: int, source: Source) -> dict[str, Hashable]:
        """Equal for the names of one file. An object store has no links, and its copies take room of their own."""
        store, found = self._steps.store(step), dict[str, Hashable]()
        for file in source.manifest.files or ():
            with suppress(FileNotFoundError):
                found[file.name] = (store.stamp(file.name), file.checksum, step if store.distant else None)
        return found

    def describe(self) -> list[StepInfo]:
        found = [StepInfo(step, self.path(step), damage=LOST) for step in self.listing.lost]
        seen: set[Hashable] = set()
        for step in self.listing.committed:
            try:
                found.append(self._describe(step, self._steps.store(step), seen))
            except CorruptError as error:
                if not self.is_gone(step):
                    found.append(StepInfo(step, self.path(step), damage=str(error)))
            except (OSError, FormatError):
                if not self.is_gone(step):
                    raise
        return sorted(found, key=lambda info: info.step)

    def is_gone(self, step: int) -> bool:
        """A run that is under way removes its old steps."""
        return step not in self._steps.listing().committed

    def _describe(self, step: int, store: Store, seen: set[Hashable]) -> StepInfo:
        record = self._steps.record(step)
        with closing(reader.open_folder(self.path(step), store)) as source:
            files, stamps = source.manifest.files or [], self.stamps(step, source)
            nbytes = sum(stored.nbytes for stored in source.manifest.tensors)
            stored = source.end + sum(file.size for file in files)
            new = source.end + sum(file.size for file in files if file.name in stamps and stamps[file.name] not in seen)
        seen.update(stamps.values())
        metrics = {name: record.metric(name) for name in record.metrics}
        damage = "a data file is missing." if len(stamps) < len(files) else None
        return StepInfo(step, self.path(step), nbytes, stored, new, metrics, damage)


def root_at(place: Place) -> Root | None:
    if place.kind(to_write=False) != "folder":
        return None
    try:
        names = place.folder().names()
    except FileNotFoundError:  # a web server lists nothing
        return None
    is_series = folder.MANIFEST not in names and any(folder.step_of(name) is not None for name in names)
    return Root(place) if is_series else None
