"""Replaces a checkpoint so that, whenever the writer or the power fails, the old or the new one is there.

One rename is the commit, and all that it points to is durable before it. Nothing is deleted while a
live writer, or a manifest that could still be the one on disk, needs it. No writer waits for another.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias

from tensorkeep.errors import FormatError, TensorkeepError, quote
from tensorkeep.format.manifest import DataFile, Manifest
from tensorkeep.native import folder, index, plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.native.plan import FilePlan
from tensorkeep.stores.base import Store, Writer
from tensorkeep.transfer.progress import Meter

Job: TypeAlias = Callable[[Meter], None]


class Writable(Protocol):
    """A file of any format. It may end short of `size` unless that is `exact`."""

    size: int
    exact: bool

    def write(self, writer: Writer, meter: Meter) -> None: ...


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


class FolderSave:
    """Planned in full when it is made, so that a state past a limit is refused before any write."""

    def __init__(self, manifest: Manifest, files: Sequence[FilePlan], metadata: dict[str, str], compress: bool) -> None:
        self._manifest = manifest
        self._files = files
        self._metadata = metadata
        self._compress = compress
        self._manifest_plan = self._manifest_file("0" * 16)
        self.names: list[str] = []  # of the data files, once they are begun

    def write(self, store: Store, meter: Meter, *, is_step: bool = False) -> None:
        """The folder of a series' step is ours by its name, whatever has been put into it."""
        with store.ensure():
            if not is_step:
                _refuse_other_contents(store)
            self._write(store, meter)
        _sweep(store, None)

    def _write(self, store: Store, meter: Meter) -> None:
        meter.expect(sum(file.work(store.ordered) for file in (self._manifest_plan, *self._files)))
        # The manifest's draft comes first: while it is held, this save's data files are not litter.
        draft = store.draft(MANIFEST)
        try:
            draft.begin()
            _sweep(store, draft.token)  # killed saves may have taken the room that this one needs
            for number, file in enumerate(self._files):
                self.names.append(folder.data_name(draft.token, number))
                file.put(store, self.names[-1], MANIFEST, meter)
            store.sync()
            manifest = self._manifest_file(draft.token)
            manifest.write(draft.open(manifest.size), meter)
            draft.commit()
        finally:
            draft.close(self.names)

    def _manifest_file(self, token: str) -> FilePlan:
        self._manifest.files = [
            DataFile(folder.data_name(token, number), file.size, file.checksum or "0" * 32)
            for number, file in enumerate(self._files)
        ]
        return plan.file_of([], self._compress, self._metadata, self._manifest)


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
