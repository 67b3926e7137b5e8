"""The one writer of a series. Nothing that should be kept goes before a newer step has committed.

Of several ranks, each writes its own files, and rank 0 does all the rest.
"""

import difflib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from tensorkeep.errors import CorruptError, MismatchError, TensorkeepError, quote
from tensorkeep.format import header
from tensorkeep.format.manifest import Manifest
from tensorkeep.groups.base import Group
from tensorkeep.native import commit, folder, plan
from tensorkeep.series import growth
from tensorkeep.series.retention import Retention
from tensorkeep.series.reuse import Reuse
from tensorkeep.series.steps import Record, Steps
from tensorkeep.stores.base import Claim
from tensorkeep.transfer.progress import Meter


class Admitted(NamedTuple):
    """A step that may be written."""

    step: int
    record: Record
    rewind: bool
    after: int | None  # the newest sound step before it


class Writer:
    def __init__(self, steps: Steps, retention: Retention, compress: bool, reuse: bool, group: Group) -> None:
        self._steps = steps
        self._retention = retention
        self._compress = compress
        self._reuse = Reuse(compress, group.rank, group.size, steps.root.distant) if reuse else None
        self._claim: Claim | None = None
        self._records: dict[int, Record] = {}
        self._damaged: set[int] = set()
        self._has_hinted = False
        self.notices: list[str] = []  # for the caller's thread to warn of

    def pass_over(self, step: int) -> None:
        """A damaged step neither blocks a save nor counts as kept."""
        self._damaged.add(step)
        if self._reuse:
            self._reuse.forget()

    def sound(self, steps: list[int]) -> list[int]:
        return [step for step in steps if step not in self._damaged]

    def close(self) -> None:
        if self._claim:
            self._claim.close()

    def admit(self, step: int, state: commit.FolderState, metrics: dict[str, float | str], rewind: bool) -> Admitted:
        record = Record(metrics)
        after = state.meeting.ask_first(
            f"the save of step {step}", lambda: self._admit(step, state.manifest, record, rewind), int | None
        )
        return Admitted(step, record, rewind, after)

    def _admit(self, step: int, manifest: Manifest, record: Record, rewind: bool) -> int | None:
        self._steps.listing()  # refuses a root that is something else, before anything is put into it
        self._take_claim()
        sound = self.sound(self._steps.listing().committed)
        if sound and step <= sound[-1] and not rewind:
            raise MismatchError(
                f"step {step} is not after the newest, which is {sound[-1]}. Resume from that, use another folder, "
                "or pass rewind=True to save this step and delete the later ones."
            )
        after, before = max((old for old in sound if old < step), default=None), Record()
        with suppress(OSError, TensorkeepError):
            before = before if after is None else self._record(after)
        if notice := growth.observe(manifest, step, before, record):
            self.notices.append(notice)
        self._hint_at_misspelling(record.metrics)
        return after

    def write(self, admitted: Admitted, state: commit.FolderState, meter: Meter) -> None:
        steps, step, reuse, encoded = self._steps, admitted.step, self._reuse, state.encoded
        is_first = state.meeting.rank == 0
        for other in steps.listing().unfinished if is_first else ():  # killed saves may have taken the room
            with suppress(OSError):
                steps.discard(other)
        if reuse is None:
            files = plan.data_files(encoded, range(len(encoded.items)), None, self._compress)
        else:
            if not reuse and admitted.after is not None:
                reuse.adopt(steps.store(admitted.after))
            files = reuse.files(encoded)
        metadata = {header.STEP: msgspec.json.encode(admitted.record).decode()}
        save = state.saver(files, metadata, self._compress)
        self._records.pop(step, None)
        if is_first:
            steps.root.detach(folder.step_name(step))  # a link leads to another run's step
        names = save(steps.store(step), meter, True)
        self._damaged.discard(step)
        if reuse is not None:
            reuse.remember(steps.store(step), names, files)
        if is_first:
            self._prune(admitted)

    def _take_claim(self) -> None:
        if self._claim and self._claim.is_held():
            return
        self._records.clear()
        with self._steps.root.ensure(parents=True):
            self._claim = self._steps.root.claim()
        if self._claim is None:
            raise TensorkeepError(
                "another Series is writing to this folder, in this process or another. Close that one, or give each "
                "run a folder of its own. Ranks of one run save together with group=, or from rank 0 alone."
            )

    def _record(self, step: int) -> Record:
        if step not in self._records:
            self._records[step] = self._steps.record(step)
        return self._records[step]

    def _prune(self, admitted: Admitted) -> None:
        step, listing = admitted.step, self._steps.listing()
        present = sorted(listing.committed + listing.lost)
        if admitted.rewind:  # oldest first: until the last is gone, a resume finds what it would have found before
            for later in (other for other in present if other > step):
                self._discard(later)
        if self._retention.keeps_all:
            return
        try:
            earlier = [other for other in self.sound(listing.committed) if other == step or self._opens(other, step)]
            kept = self._retention.kept(earlier, self._value_at(admitted.record, step))
            for old in (other for other in present if other not in kept and (other < step or other in self._damaged)):
                self._discard(old)
        except (OSError, TensorkeepError) as error:
            self.notices.append(f"step {step} is saved, but old steps could not be deleted: {error}")

    def _opens(self, step: int, newest: int) -> bool:
        try:
            return step < newest and self._record(step) is not None
        except CorruptError:
            return False

    def _value_at(self, record: Record, newest: int) -> Callable[[int], float]:
        best = self._retention.best
        return lambda step: (record if step == newest else self._record(step)).metric(best.metric if best else "")

    def _discard(self, step: int) -> None:
        self._records.pop(step, None)
        self._steps.discard(step)
        self._damaged.discard(step)

    def _hint_at_misspelling(self, metrics: dict[str, float | str]) -> None:
        best = self._retention.best
        if best is None or self._has_hinted:
            return
        near = difflib.get_close_matches(best.metric, metrics, 1, 0.8)
        self._has_hinted = bool(near)
        if near and best.metric not in metrics:
            self.notices.append(f"keep_best goes by {quote(best.metric)}, but the metrics have {quote(near[0])}.")
