"""Replaces a checkpoint so that, whenever the writer or the power fails, the old or the new one is there.

One rename is the commit, and all that it points to is durable before it. Nothing is deleted while a
live writer, or a manifest that could still be the one on disk, needs it. No writer waits for another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

from tensorkeep.errors import FormatError, TensorkeepError, quote
from tensorkeep.format.manifest import DataFile, Manifest
from tensorkeep.groups.base import Alone
from tensorkeep.groups.meeting import Meeting
from tensorkeep.native import folder, index, plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.native.plan import FilePlan
from tensorkeep.stores.base import Draft, Store
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.resend import Writable
from tensorkeep.transfer.snapshot import Staging
from tensorkeep.tree.encoded import Encoded

Job: TypeAlias = Callable[[Meter], object]
# Commits a folder, which may be a series' step, and returns the names of the data files that this process wrote.
Saver: TypeAlias = Callable[[Store, Meter, bool], list[str]]


def write_file(store: Store, name: str, file: Writable, meter: Meter) -> None:
    draft = store.draft(name)
    try:
        draft.begin()
        with suppress(PermissionError):  # a folder that may be written to and not listed
            for token in {store.draft_token(name, other) for other in store.names()} - {draft.token}:
                if token:
                    store.reap(name, token)
        file.write(draft.open(file.size, exact=file.exact), meter)
        draft.commit()
    finally:
        draft.close()


class FolderState(ABC):
    """A state on its way into a folder, from one process or from many. Write it within `with meeting:`."""

    meeting: Meeting

    @property
    @abstractmethod
    def encoded(self) -> Encoded:
        """What this process has to write."""

    @property
    @abstractmethod
    def manifest(self) -> Manifest:
        """The whole tree, which only rank 0 has."""

    @abstractmethod
    def snapshot(self, staging: Staging) -> None:
        """Go on with a copy, and with a meeting that another thread may use."""

    @abstractmethod
    def saver(self, files: Sequence[FilePlan], metadata: dict[str, str], compress: bool) -> Saver:
        """`files` hold `encoded`."""


class WholeState(FolderState):
    def __init__(self, encoded: Encoded) -> None:
        self.meeting = Meeting(Alone())
        self._encoded = encoded

    @property
    def encoded(self) -> Encoded:
        return self._encoded

    @property
    def manifest(self) -> Manifest:
        return self._encoded.manifest

    def snapshot(self, staging: Staging) -> None:
        self._encoded = plan.snapshot(self._encoded, staging)

    def saver(self, files: Sequence[FilePlan], metadata: dict[str, str], compress: bool) -> Saver:
        def manifest_file(token: str) -> FilePlan:
            self.manifest.files = [
                DataFile(folder.data_name(token, number), file.size, file.checksum or "0" * 32)
                for number, file in enumerate(files)
            ]
            return plan.file_of([], compress, metadata, self.manifest)

        def write(store: Store, meter: Meter, is_step: bool) -> list[str]:
            names: list[str] = []
            meter.expect(sum(file.work(store.ordered) for file in (planned, *files)))
            with folder_draft(store, names, is_step=is_step) as draft:
                for number, file in enumerate(files):
                    names.append(folder.data_name(draft.token, number))
                    file.put(store, names[-1], MANIFEST, meter)
                store.sync()
                manifest = manifest_file(draft.token)
                manifest.write(draft.open(manifest.size), meter)
                draft.commit()
            return names

        planned = manifest_file("0" * 16)  # so that a state past a limit is refused before any write
        return write


@contextmanager
def folder_draft(store: Store, names: list[str], *, is_step: bool) -> Iterator[Draft]:
    """The draft of a folder's manifest. Unless it is committed, the data files that are then in `names` go with it.

    The folder of a series' step is ours by its name, whatever has been put into it.
    """
    with store.ensure():
        if not is_step:
            _refuse_other_contents(store)
        draft = store.draft(MANIFEST)  # it comes first: while it is held, this save's data files are not litter
        try:
            draft.begin()
            _sweep(store, draft.token)  # killed saves may have taken the room that this one needs
            yield draft
        finally:
            draft.close(names)
    _sweep(store, None)


def _refuse_other_contents(store: Store) -> None:
    names = store.names()
    others = sorted(name for name in names if not folder.token_of(store, name))
    if others and MANIFEST not in others:
        raise FormatError(
            f"this folder is not a checkpoint, and holds something else, such as {quote(others[0])}. "
            "Save to a new or empty folder."
        )


def _sweep(store: Store, own_token: str | None) -> None:
    """Delete the files of dead writers, and of replaced checkpoints. What it cannot, the next save will.

    The order matters: a writer that is dead before the manifest is read cannot commit after it.
    """
    try:
        tokens = {name: folder.token_of(store, name) for name in store.names()}
        dead = {token for token in set(tokens.values()) - {own_token} if token and store.reap(MANIFEST, token)}
        litter = {name for name, token in tokens.items() if token in dead and folder.data_token(name)}
        if litter:
            litter -= {file.name for file in index.data_files(store)}
    except (OSError, TensorkeepError):
        litter = set()
    # The manifest that we read may be another writer's, and not yet durable. And our own draft must be
    # durable before our data files, or a first save that loses power would look like a lost manifest.
    if litter or own_token:
        store.sync()
    for name in litter:
        with suppress(OSError):
            store.remove(name)
