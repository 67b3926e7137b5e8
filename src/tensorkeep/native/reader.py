"""Opens a checkpoint of ours as a source. Each index is believed only after its checksum has passed."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import msgspec

from tensorkeep import dtypes, memory
from tensorkeep.errors import CorruptError, FormatError, tensor_at
from tensorkeep.format import container, paths
from tensorkeep.format.manifest import PER_RANK, Composite, Manifest, Stored, malformed
from tensorkeep.native import folder, index, ranked
from tensorkeep.native.data_files import DataFiles
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import Store
from tensorkeep.stores.reopening import MOST_HELD_OPEN
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.source import Extent, OwnValues, ReplacedError, Source


class NativeSource(Source):
    format = "tensorkeep"
    has_checksums = True

    def __init__(self, name: str, prefix: Prefix, store: Callable[[], Store]) -> None:
        """`store` gives the folder that the file lies in, should it turn out to be a folder's manifest."""
        with memory.collector_paused():
            self._header = index.read_header(prefix)
            self._common = common = index.read_checked_manifest(prefix.reader, self._header)
        super().__init__(name, prefix.reader, self._header.size + self._header.data_size)
        self.metadata, self.identity = self._header.metadata, self._header.checksum
        self.ranks = len(common.ranks) or 1
        self._files = None
        if common.files:
            self._files = DataFiles(store(), common.files, self.identity)
            if not common.ranks or len(common.files) <= MOST_HELD_OPEN:  # of very many, a rank needs only a few
                self._files.hold()
        self._ranks = ranked.Ranks(common, self._files) if self._files and common.ranks else None

    @cached_property
    def manifest(self) -> Manifest:  # type: ignore[override]
        return self._with_own_values(lambda path: True, None, _raise)

    def narrow(self, wanted: Callable[[str], bool], rank: int | None) -> None:
        self.manifest = self._with_own_values(wanted, rank, _raise)

    def all_extents(self) -> Iterator[Extent | CorruptError]:
        damage: list[CorruptError] = []
        if "manifest" not in vars(self):
            self.manifest = self._with_own_values(lambda path: True, None, damage.append)
        yield from damage
        yield from super().all_extents()

    def extents(self, stored: int) -> list[Extent]:
        tensor = self.manifest.tensors[stored]
        if tensor.shards:
            if not self._ranks:
                raise malformed("it has shards, and no files")
            return [self._ranks.joined(tensor)]
        found, end = [], tensor.nbytes
        for piece in reversed(tensor.pieces):
            if self._files is None:
                name, reader, held = "", self.reader, self._header
            else:
                name = self._files.name(piece.file)
                reader, held = self._files.get(piece.file, paths.entry_path(piece.entry))
            extent = index.extent_of(reader, held, piece.entry)
            if extent.size != end - piece.start or not _reads_alike(tensor, piece.entry, held.entries[piece.entry]):
                raise malformed(f"{tensor_at(extent.path)} and its entry differ")
            extent.start, extent.file = piece.start, name
            found.append(extent.check_present())
            end = piece.start
        return found[::-1]

    def close(self) -> None:
        super().close()
        if self._files:
            self._files.close()

    def _with_own_values(
        self, wanted: Callable[[str], bool], rank: int | None, on_damage: Callable[[CorruptError], Any]
    ) -> Manifest:
        common = self._common
        marks = {at: n for at, n in enumerate(common.nodes if self._ranks else ()) if getattr(n, "kind", 0) == PER_RANK}
        self.own_values = OwnValues(len(common.nodes), {*marks}, set())
        visits = paths.walk(common.nodes, common.root, repeat=True) if marks else ()
        chosen = {visit.node: visit.path for visit in visits if visit.node in marks and wanted(visit.path)}
        if not chosen or not self._ranks:
            return common
        manifest = msgspec.structs.replace(
            common, nodes=[*common.nodes], tensors=[*common.tensors], optimizers=[*common.optimizers]
        )
        values = []
        for number in range(self.ranks) if rank is None else [rank]:
            try:
                values.append(self._ranks.graft(manifest, number, next(iter(chosen.values()))))
            except ReplacedError:
                raise
            except CorruptError as damage:
                on_damage(damage)
        manifest.nodes.append(None)
        nothing, moves = len(manifest.nodes) - 1, {}
        for at in chosen:
            keys = [common.nodes[arg] for arg in getattr(marks[at], "args", ())]
            if len(keys) != 1 or type(keys[0]) is not str:
                raise malformed("a rank's own value has no key")
            found = tuple(own.get(keys[0], nothing) for own in values)
            if rank is None:
                manifest.nodes[at] = Composite("list", items=found)
            else:
                (moves[at],) = found
        ranked.redirect(manifest, moves)
        self.own_values.marked.update(moves.values())
        self.own_values.vacant.update([nothing] if moves else [])
        return manifest


def _raise(error: CorruptError) -> None:
    raise error


def is_ours(store: Store, names: list[str]) -> bool:
    return any(name == MANIFEST or folder.token_of(store, name) for name in names)


def open_folder(name: str, store: Store) -> NativeSource:
    with ExitStack() as opened:
        try:
            reader = opened.enter_context(closing(store.open(MANIFEST)))
        except FileNotFoundError:
            raise _no_manifest(name, store) from None
        try:
            source = NativeSource(name, Prefix(reader), lambda: store)
        except CorruptError as error:
            raise type(error)(f"in {MANIFEST}, {error}") from None
        opened.pop_all()
        return source


def _no_manifest(name: str, store: Store) -> Exception:
    names = store.names()
    if MANIFEST in names:
        return ReplacedError(f"its {MANIFEST} cannot be opened; it may be a link to a file that is gone.")
    if any(store.draft_token(MANIFEST, file) for file in names):
        return FileNotFoundError(
            errno.ENOENT, "No checkpoint yet: the first save to this folder has not finished", name
        )
    if any(map(folder.data_token, names)):
        return CorruptError(f"this folder has data files, but its {MANIFEST} is missing. Copy the whole folder again.")
    if any(folder.step_of(file) is not None for file in names):
        return FormatError("this is a series of checkpoints. Use tensorkeep.Series, or give the path of one step.")
    kind = "a plain folder" if names else "an empty folder"
    return FormatError(f"this is {kind}, not a checkpoint: it has no {MANIFEST}. Give the path of a checkpoint.")


def _reads_alike(tensor: Stored, name: str, entry: container.Entry) -> bool:
    """Whether a stock reader, which sees the entry alone, gets the same tensor as we do."""
    expected = container.entry_type(dtypes.lookup(tensor.dtype), tensor.shape)
    return expected == (entry.dtype, entry.shape) or name.startswith(paths.RESERVED)
