"""One save: its options checked, and its bytes sent to a file, a folder or a file object, now or in the background."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from tensorkeep import arguments, background
from tensorkeep.errors import FormatError, naming
from tensorkeep.groups.meeting import Meeting
from tensorkeep.locations import FileWriter, Location, Place, StorageOptions
from tensorkeep.native import commit, plan
from tensorkeep.stores.base import IO
from tensorkeep.transfer.progress import Meter, Progress, metering
from tensorkeep.transfer.snapshot import Staging
from tensorkeep.tree.encoded import Encoded


class Save:
    """Encode the state within `naming(save.name)`, and then `run` or `start`."""

    def __init__(
        self,
        dest: Location,
        *,
        metadata: Mapping[str, str] | None = None,
        max_file_size: int | str | None = None,
        compress: bool = False,
        durable: bool = True,
        progress: Progress = None,
        io: IO = "auto",
        storage_options: StorageOptions = None,
    ) -> None:
        self._place = Place(dest, "write", io, storage_options)
        self.name = self._place.name
        self._is_path = isinstance(dest, (str, bytes, os.PathLike))
        self._metadata = arguments.metadata(metadata)
        self._limit = arguments.file_size(max_file_size)
        self._compress = compress
        self._durable = durable
        self._progress = progress

    def run(self, encoded: Encoded) -> None:
        # An earlier save that is still under way would otherwise replace this one.
        background.LONE.settle(only=self._place.identity())
        self._write(self._plan(encoded))

    def start(self, encoded: Encoded) -> "Future[None]":
        """Copy the state's bytes, and write the copy on a thread."""
        with background.LONE.turn():
            with naming(self.name):
                copied = plan.snapshot(encoded, Staging())
            return background.LONE.start(partial(self._write, self._plan(copied)), self.name, self._place.identity())

    def run_with(self, meeting: Meeting, state: Any, pinned: bool) -> None:
        """As one of several ranks."""
        background.LONE.settle(only=self._place.identity())
        self._write(self._plan_folder(self._share(meeting, state, pinned)))

    def start_with(self, meeting: Meeting, state: Any, pinned: bool) -> "Future[None]":
        def write() -> None:
            with shared.meeting:
                self._write(job)

        with background.LONE.turn():
            shared = self._share(meeting, state, pinned)
            shared.snapshot(Staging())
            job = self._plan_folder(shared)
            meeting.agree("a save's snapshot")
            return background.LONE.start(write, self.name, self._place.identity())

    def _share(self, meeting: Meeting, state: Any, pinned: bool) -> commit.FolderState:
        from tensorkeep.ranks.collective import SharedState

        if not self._is_path:
            raise ValueError("with group=, a save makes a folder, and so needs the path of one")
        if meeting.rank == 0 and self._place.kind(to_write=True) not in ("folder", "missing"):
            raise FormatError("this is a file, and a save with group= would make it a folder. Use a new path.")
        return SharedState(meeting, state, pinned)

    def _plan_folder(self, state: commit.FolderState) -> commit.Job:
        files = plan.data_files(state.encoded, range(len(state.encoded.items)), self._limit, self._compress)
        save, store = state.saver(files, self._metadata, self._compress), self._place.folder(durable=self._durable)
        return lambda meter: save(store, meter, False)

    def _plan(self, encoded: Encoded) -> commit.Job:
        """All that can be refused is refused here, and a relative path is resolved."""
        place, limit = self._place, self._limit
        with naming(self.name):
            kind = place.kind(to_write=True)
            if kind == "stream" and limit is not None:
                raise ValueError("max_file_size= makes a folder, and so needs the path of one")
            if kind == "folder" and limit is None:
                raise FormatError(
                    "this names a folder, and a save would make it a file. Pass max_file_size=, or a file's path."
                )
            if kind == "file" and limit is not None:
                raise FormatError(
                    "this is a file, and max_file_size= would make it a folder. Remove it, or use a new path."
                )
            if limit is not None:
                return self._plan_folder(commit.WholeState(encoded))
            file = plan.single_file(encoded, self._metadata, self._compress)
            return partial(self._write_file, file, place.file_writer(durable=self._durable), place.is_ordered())

    def _write(self, job: commit.Job) -> None:
        with naming(self.name), metering(self._progress, "saving") as meter:
            job(meter)

    def _write_file(self, file: plan.FilePlan, write: FileWriter, ordered: bool, meter: Meter) -> None:
        meter.expect(file.work(ordered))
        write(file, meter)
