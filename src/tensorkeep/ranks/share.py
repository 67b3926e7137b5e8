"""One rank's part of a save: the entries that it was assigned, and its own values."""

from collections.abc import Sequence

import msgspec

from tensorkeep import dtypes
from tensorkeep.arrays.lazy import MadeArray
from tensorkeep.arrays.scattered import Scattered
from tensorkeep.errors import MismatchError
from tensorkeep.format import grid, paths
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.format.manifest import DataFile, Manifest, Piece, Stored
from tensorkeep.groups.meeting import Message
from tensorkeep.memory import Bytes
from tensorkeep.native import folder, plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.native.plan import FilePlan
from tensorkeep.ranks import messages
from tensorkeep.ranks.messages import NUMBER, Assignment, Report, Task
from tensorkeep.stores.base import Store
from tensorkeep.transfer import workers
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.writes import Content, Slice
from tensorkeep.tree.encode import RankState
from tensorkeep.tree.encoded import Encoded, Item


class _Repeated(Content):
    """A `Lazy` that ranks have compared. Each writes a part of what it makes next, so that must be the same."""

    any_thread = False

    def __init__(self, lazy: MadeArray) -> None:
        self.nbytes = lazy.nbytes
        self._lazy = lazy
        self._digest = b""
        self._made: Content | None = None

    def digest(self) -> bytes:
        self._digest = self._digest or self._lazy.digest()
        return self._digest

    def fill(self, start: int, out: Bytes) -> None:
        if self._made is None:
            _, made = self._lazy._lazy._made(self._lazy.who)
            if made.digest() != self.digest():
                raise MismatchError(
                    f"{self._lazy.who} made other values when it was asked again, so nothing was saved. "
                    "With group=, make() must be repeatable, and must not talk to other ranks."
                )
            self._made = made
        self._made.fill(start, out)
        if start + len(out) == self.nbytes:
            self.let_go()

    def let_go(self) -> None:
        self._made = None


class Share:
    def __init__(self, state: RankState, said: Message, assignment: bytes, rank: int, size: int) -> None:
        """`said` is how this rank described `state`."""
        assigned = msgspec.msgpack.decode(assignment, type=Assignment)
        self._rank, self._size = rank, size
        self._own = state.own.manifest if assigned.has_own_values else None
        self._replicated: list[Content] = []
        self._parts: list[tuple[int, int, Stored]] = []  # of whole tensors: the number, the start, and the entry
        self.encoded = Encoded(Manifest(0, [None], []), [])  # a stored tensor for each entry to write
        self.names: list[str] = []  # of its data files, once they are begun
        for task in assigned.tasks[messages.key_of(said.common)]:
            content, stored = state.common.items[task.stored].content, state.common.manifest.tensors[task.stored]
            content = _Repeated(content) if task.compare and isinstance(content, MadeArray) else content
            self._replicated += messages.cell_contents(content) if task.compare else []
            if task.shards:
                assert isinstance(content, Scattered)
                self._add_shards(task, content, assigned.writers[task.shards.writers])
            else:
                self._add_parts(task, content, stored)
        for item, stored in zip(state.own.items, state.own.manifest.tensors, strict=True):
            self._add(item._replace(role=f"own-{item.role}"), stored)

    def hash_replicas(self) -> Message:
        contents, self._replicated = self._replicated, []
        found = {at: one.digest() for at, one in enumerate(contents) if not one.any_thread or one.nbytes < CHUNK_BYTES}
        rest = [at for at in range(len(contents)) if at not in found]
        threads = min(workers.cores(), len(rest))
        workers.run(rest, lambda at: {at: contents[at].digest()}, found.update, threads=threads, ahead=len(rest))
        return Message(own=b"".join(found[at][: NUMBER.itemsize] for at in range(len(contents))))

    def write(self, store: Store, token: str, files: Sequence[FilePlan], meter: Meter) -> Message:
        """Make durable the files that hold `encoded`, and say what they are."""
        own = [plan.file_of([], False, None, self._own, own_values=True)] if self._own else []
        meter.expect(sum(file.work(store.ordered) for file in (*files, *own)))
        written = []
        for number, file in enumerate((*files, *own)):
            self.names.append(folder.data_name(token, number * self._size + self._rank))
            file.put(store, self.names[-1], MANIFEST, meter)
            written.append(DataFile(self.names[-1], file.size, file.checksum))
        if written:
            store.sync()
        pieces = [
            (number, Piece(piece.entry, piece.file, start + piece.start))
            for number, start, stored in self._parts
            for piece in stored.pieces
        ]
        return Message(own=msgspec.msgpack.encode(Report(written, pieces)))

    def _add(self, item: Item, stored: Stored) -> Stored:
        self.encoded.items.append(item)
        self.encoded.manifest.tensors.append(stored)
        return stored

    def _add_shards(self, task: Task, tensor: Scattered, writers: list[int]) -> None:
        assert task.shards
        cells = {}
        for cell, region, _, array in (held for held in tensor.held if held.array.nbytes):
            found = cell if tensor.cuts is not None else grid.cell_of(tensor.shape, task.shards, region)
            assert found is not None
            if writers[found] == self._rank:
                cells[found] = array
        for cell, array in cells.items():
            self._add(Item(task.name, paths.shard_role(cell), array), Stored(array.dtype.name, array.shape, []))

    def _add_parts(self, task: Task, content: Content, stored: Stored) -> None:
        stops = [*(start for _, start in task.parts[1:]), content.nbytes]
        for (rank, start), stop in zip(task.parts, stops, strict=True):
            if rank != self._rank:
                continue
            item, dtype, shape = Item(task.name, task.role, content), dtypes.lookup(stored.dtype), stored.shape
            if len(task.parts) > 1:
                item = Item(task.name, paths.piece_role(task.role, start), Slice(content, start, stop))
                dtype = dtypes.BYTE if start % dtype.itemsize or stop % dtype.itemsize else dtype
                shape = ((stop - start) // dtype.itemsize,)
            self._parts.append((task.number, start, self._add(item, Stored(dtype.name, shape, []))))
