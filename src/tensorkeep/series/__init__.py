"""The checkpoints of one training run, by step."""

import errno
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tensorkeep import api
from tensorkeep.background import Lane
from tensorkeep.errors import CorruptError, FormatError, MismatchError, naming, printable, warn
from tensorkeep.groups import group_of
from tensorkeep.groups.meeting import Meeting
from tensorkeep.locations import Place, StorageOptions
from tensorkeep.native import folder
from tensorkeep.native.commit import FolderState, WholeState
from tensorkeep.ranks.collective import SharedState
from tensorkeep.series.retention import Retention
from tensorkeep.series.steps import Steps, recordable
from tensorkeep.series.stopping import StopFlag
from tensorkeep.series.writer import Admitted, Writer
from tensorkeep.stores.base import IO
from tensorkeep.transfer.progress import Progress, metering
from tensorkeep.transfer.snapshot import Staging
from tensorkeep.tree.encode import encode

T = TypeVar("T")
_MOST_STEP = (1 << 63) - 1


class Series:
    """A folder of steps, each an ordinary checkpoint. It has one writer, and any number of readers.

    Args:
        root: The folder's path or URL. The first save makes it.
        keep_last: Keep this many of the newest steps.
        keep_every: Keep each step that is a multiple of this.
        keep_best: `(metric, "min" or "max", n)`: keep the n best steps by that metric.
            With none of these three, every step is kept. With any, so is the newest.
        compress: As for `tensorkeep.save`.
        reuse: Share the files of unchanged tensors with the step before.
        signals: Catch these until `close`, and have `stop_requested` tell of them.
        io: As for `tensorkeep.save`.
        storage_options: As for `tensorkeep.save`.
        group: A torch process group, or "jax". Every rank must then make each call that saves or loads, and each
            call of `stop_requested`. The metrics are rank 0's.
        pinned: As for `tensorkeep.save`. The snapshot of `save_async` is then pinned too.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        compress: bool = False,
        reuse: bool = True,
        signals: Iterable[int] = (),
        io: IO = "auto",
        storage_options: StorageOptions = None,
        group: Any = None,
        pinned: bool | None = None,
    ) -> None:
        place = Place(os.fspath(root), "write", io, storage_options)
        self._name, self._root = place.name, place.resolved()
        self._group = None if group is None else group_of(group)
        self._access: dict[str, Any] = {"io": io, "storage_options": storage_options, "group": self._group}
        self._pinned = bool(pinned)
        self._steps = Steps(place.folder())
        self._retention = Retention(keep_last, keep_every, keep_best)
        self._writer = Writer(self._steps, self._retention, compress, reuse, group_of(self._group))
        self._lane = Lane(must_settle=True)
        self._staging = Staging()
        self._closed = False
        self._stop = StopFlag(signals)
        self.loaded_step: int | None = None  # the step that the last load, restore or resume came from

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        rewind: bool = False,
        progress: Progress = None,
    ) -> None:
        """Commit a step, and then delete the steps that are no longer kept.

        A step at or below the newest is a `MismatchError` unless `rewind` is set, which deletes the later ones.
        """
        with self._admitting(step, state, metrics, rewind) as (admitted, agreed):
            self._write(admitted, agreed, progress)

    def save_async(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        rewind: bool = False,
        progress: Progress = None,
    ) -> "Future[None]":
        """Copy the state, and `save` the copy on a thread. The next `save`, `wait` or `close` raises its failure."""

        def write() -> None:
            with agreed.meeting:
                self._write(admitted, agreed, progress)

        with self._admitting(step, state, metrics, rewind) as (admitted, agreed):
            agreed.meeting.agree("a save's snapshot", partial(agreed.snapshot, self._staging))
            return self._lane.start(write, str(self.path(step)))

    def wait(self) -> None:
        """Return once the save in flight has committed."""
        self._lane.settle()
        self._tell()

    def close(self) -> None:
        """Wait, give back the snapshot's memory and the signals, and let another writer in."""
        with ExitStack() as ending:
            ending.callback(self._stop.close)
            self._lane.join()
            self._closed = True
            ending.callback(self._staging.release)
            ending.callback(self._writer.close)
            self.wait()

    def stop_requested(self) -> bool:
        """Whether one of `signals` has arrived, at any rank."""
        return group_of(self._group).any(self._stop.is_set)

    def steps(self) -> list[int]:
        """The committed steps, ascending."""
        with naming(self._name):
            return self._steps.listing().committed

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def best(self) -> int | None:
        """The best step by `keep_best`'s metric, or None if no step has a value for it."""
        best = self._retention.best
        if best is None:
            raise ValueError('best() needs to know what is better: make the Series with keep_best=("loss", "min", 1)')

        def value_at(step: int) -> float:
            try:
                with naming(str(self.path(step))):
                    return self._steps.record(step).metric(best.metric)
            except (FileNotFoundError, CorruptError):
                return math.nan

        return next(iter(best.ranked(self._writer.sound(self.steps()), value_at)), None)

    def path(self, step: int) -> Path | str:
        """The step's folder, which every verb takes. Only a URL is a string."""
        name = folder.step_name(_step_number(step))
        return self._root / name if isinstance(self._root, Path) else f"{self._root}/{name}"

    def load(self, step: int | None = None, **options: Any) -> Any:
        """`tensorkeep.load` of a step. By default, of the newest that is not damaged."""
        options = self._reading(options)
        return self._read(step, partial(api.load, **options), options["group"])

    def restore(self, target: T, step: int | None = None, **options: Any) -> T:
        """`tensorkeep.restore` from a step. By default, from the newest that is not damaged."""
        options = self._reading(options)

        def fill(path: Path | str) -> T:
            if step is None and not options.get("strict", True):
                # An older step need not overwrite all that a damaged one would leave in the target.
                api.verify(path, **{name: options[name] for name in self._access})
            return api.restore(target, path, **options)

        return self._read(step, fill, options["group"])

    def resume(self, state: T, **options: Any) -> T:
        """`restore` from the newest step that is not damaged. If there are no steps, return `state` as it is."""
        self._lane.join()
        return self.restore(state, **options) if self._present(options.get("group", self._group)) else state

    def __enter__(self) -> "Series":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Series {self._name!r}>"

    @contextmanager
    def _admitting(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None, rewind: bool
    ) -> Iterator[tuple[Admitted, FolderState]]:
        if self._closed:
            raise ValueError(f"{self!r} has been closed")
        with Meeting(group_of(self._group)) as meeting:
            step, values = _step_number(step), recordable(metrics)
            with self._lane.turn(), naming(self._name):
                if self._group is None:
                    agreed: FolderState = WholeState(encode(state, pinned=self._pinned))
                else:
                    agreed = SharedState(meeting, state, self._pinned)
                yield self._writer.admit(step, agreed, values, rewind), agreed
        self._tell()  # last, since a warning may be raised as an error

    def _write(self, admitted: Admitted, state: FolderState, progress: Progress) -> None:
        with naming(str(self.path(admitted.step))), metering(progress, "saving") as meter:
            self._writer.write(admitted, state, meter)

    def _tell(self) -> None:
        while self._writer.notices:
            warn(f"{printable(self._name)}: {self._writer.notices.pop(0)}")

    def _reading(self, options: dict[str, Any]) -> dict[str, Any]:
        """Each step that is tried must see the same globs and names, so iterators are drained."""
        drained = {key: list(value) for key, value in options.items() if isinstance(value, Iterator)}
        return {**self._access, "pinned": self._pinned, **options, **drained}

    def _read(self, step: int | None, read: Callable[[Path | str], T], group: Any) -> T:
        self._lane.join()
        if step is None:
            return self._read_newest(read, group)
        step = _step_number(step)
        if step not in self._present(group):
            raise FileNotFoundError(errno.ENOENT, f"This series has no step {step}", self._name)
        result = read(self.path(step))
        self.loaded_step = step
        return result

    def _read_newest(self, read: Callable[[Path | str], T], group: Any) -> T:
        damage: dict[int, str] = {}
        while (step := max({*self._present(group)} - {*damage}, default=None)) is not None:
            try:
                result = read(self.path(step))
            except (CorruptError, FormatError, FileNotFoundError) as error:
                if step not in self._present(group):  # its writer has deleted it meanwhile, and so has a newer one
                    continue
                if not isinstance(error, CorruptError):
                    raise
                damage[step] = str(error)
            except MismatchError as error:
                if damage:
                    error.args = (f"{error}\nBefore that, newer steps were passed over:{_lines(damage)}",)
                raise
            else:
                self.loaded_step = step
                damage = {number: text for number, text in damage.items() if number > step}  # others were being deleted
                for number in damage:
                    self._writer.pass_over(number)
                if damage:
                    warn(f"{printable(self._name)}: using step {step}, since what is newer is damaged:{_lines(damage)}")
                return result
        if damage:
            with naming(self._name):
                raise CorruptError(f"every step is damaged:{_lines(damage)}")
        raise FileNotFoundError(errno.ENOENT, "This series has no steps", self._name)

    def _present(self, group: Any) -> list[int]:
        """As rank 0 sees them, so that all ranks try the same steps."""

        def listed() -> list[int]:
            listing = self._steps.listing()
            return listing.committed + listing.lost

        with naming(self._name), Meeting(group_of(group)) as meeting:
            return meeting.ask_first("a series' steps", listed, list[int])


def _step_number(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"a step must be a whole number, not {type(step).__name__}. The step comes before the state.")
    if not 0 <= (number := operator.index(step)) <= _MOST_STEP:
        raise ValueError(f"a step must be from 0 to {_MOST_STEP}, not {number}")
    return number


def _lines(damage: dict[int, str]) -> str:
    return "".join(f"\n  step {step}: {text}" for step, text in damage.items())
