"""The rounds of a distributed save. The manifest is replaced only after every rank has synced its files."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tensorkeep.errors import TensorkeepError
from tensorkeep.format.manifest import Manifest
from tensorkeep.groups.meeting import Meeting, Message
from tensorkeep.native import commit, folder, plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.native.plan import FilePlan
from tensorkeep.ranks import messages
from tensorkeep.ranks.coordinator import Coordinator
from tensorkeep.ranks.share import Share
from tensorkeep.stores.base import Draft, Store
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.snapshot import Staging
from tensorkeep.tree.encode import encode_rank
from tensorkeep.tree.encoded import Encoded


class SharedState(commit.FolderState):
    """A state that the ranks have agreed on, and of which this one has its share to write."""

    _coordinator: Coordinator  # on rank 0

    def __init__(self, meeting: Meeting, state: Any, pinned: bool = False) -> None:
        def coordinate(all_said: list[Message]) -> bytes:
            self._coordinator = Coordinator(all_said)
            return self._coordinator.assignment()

        self.meeting = meeting
        encoded = encode_rank(state, pinned=pinned)
        said = messages.describe(encoded)
        assignment = meeting.agree("a save's start", lambda: said, coordinate)
        self._share = Share(encoded, said, assignment, meeting.rank, meeting.size)
        meeting.agree("a save's replicas", self._share.hash_replicas, lambda said: self._coordinator.compare(said))

    @property
    def encoded(self) -> Encoded:
        return self._share.encoded

    @property
    def manifest(self) -> Manifest:
        return self._coordinator.manifest

    def snapshot(self, staging: Staging) -> None:
        self._share.encoded = plan.snapshot(self._share.encoded, staging)
        self.meeting = self.meeting.sequel()

    def saver(self, files: Sequence[FilePlan], metadata: dict[str, str], compress: bool) -> commit.Saver:
        def write(store: Store, meter: Meter, is_step: bool) -> list[str]:
            with RankCommit(store) as made:
                token = self.meeting.ask_first("a save's folder", lambda: made.begin(is_step=is_step), str)
                self.meeting.agree(
                    "a save's commit",
                    lambda: self._write_share(seeing(store, token), token, files, meter),
                    lambda said: made.commit(self._coordinator.finish(said), metadata),
                )
            return self._share.names

        return write

    def _write_share(self, store: Store, token: str, files: Sequence[FilePlan], meter: Meter) -> Message:
        """Rank 0 may have given up and cleared the folder, where late files would look like a damaged checkpoint."""
        try:
            report = self._share.write(store, token, files, meter)
            self.meeting.check_presence()
        except BaseException:
            for name in self._share.names:  # no manifest can come to list them, since they are not reported
                with suppress(OSError):
                    store.remove(name)
            raise
        return report


class RankCommit(ExitStack):
    """Rank 0's hold on the folder. If it ends without a commit, it takes every rank's files with it."""

    _draft: Draft

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._names: list[str] = []

    def begin(self, *, is_step: bool = False) -> str:
        """Returns the token of this save's files."""
        self._draft = self.enter_context(commit.folder_draft(self._store, self._names, is_step=is_step))
        self.callback(self._list)
        return self._draft.token

    def commit(self, manifest: Manifest, metadata: dict[str, str]) -> None:
        if {file.name for file in manifest.files or ()} - {*self._store.names()}:
            raise _not_shared("rank 0 does not see the files that the others wrote")
        file = plan.file_of([], False, metadata, manifest)
        self._store.sync()
        file.write(self._draft.open(file.size), Meter())
        self._draft.commit()
        self.close()

    def _list(self) -> None:
        with suppress(OSError):
            self._names += [name for name in self._store.names() if folder.data_token(name) == self._draft.token]


def seeing(store: Store, token: str) -> Store:
    """The store, if it is the one in which rank 0 has begun this save."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if any(store.draft_token(MANIFEST, name) == token for name in store.names()):
            return store
    raise _not_shared("this rank does not see the folder that rank 0 is saving to")


def _not_shared(sign: str) -> TensorkeepError:
    return TensorkeepError(
        f"the ranks do not share a filesystem, or were given different paths: {sign}. Nothing was saved. "
        "Give every rank the same path on a shared mount, or the URL of an object store."
    )
