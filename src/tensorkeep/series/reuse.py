"""Spares a step the tensors that have not changed, by giving a file of the step before a second name.

Only whole files are shared, so each step stays whole in itself. A file is shared only if this process wrote
or verified it, and nothing has written to it since.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from tensorkeep.errors import TensorkeepError
from tensorkeep.format import header, paths
from tensorkeep.format.header import CHUNK_BYTES, DIGEST_BYTES, Header
from tensorkeep.format.manifest import Piece
from tensorkeep.native import index, plan
from tensorkeep.native.plan import FilePlan, Planned
from tensorkeep.stores.base import Store
from tensorkeep.transfer import workers
from tensorkeep.transfer.progress import Meter
from tensorkeep.tree.encoded import Encoded

K = TypeVar("K")
_WORTH_A_FILE = 64 << 10
# A first step cannot know what will change. From this size on it is cut into many files, so that the second
# finds most of what is frozen in files that hold nothing else.
_SPREAD_FROM = 16 << 20
_SPREAD_FILES = 64
_DISTANT_SPREAD_FILES = 16  # there, each file takes several requests in a row


class _Known(NamedTuple):
    store: Store
    name: str
    stamp: Hashable
    header: Header
    trusted: bool


class _Linked(FilePlan):
    """Written like any other file if the link fails."""

    def __init__(self, entries: list[Planned], compress: bool, known: _Known) -> None:
        super().__init__(entries, header.Contents({}, None, None, compress))
        self._known = known
        self.linked: Header | None = None

    def put(self, store: Store, name: str, like: str, meter: Meter) -> None:
        known = self._known
        if not store.link(name, known.store, known.name):
            super().put(store, name, like, meter)
            return
        self.linked = known.header
        meter.advance(self.work(store.ordered))
        self.size, self.checksum = known.header.size + known.header.data_size, known.header.checksum


class Reuse:
    def __init__(self, compress: bool, rank: int, ranks: int, distant: bool) -> None:
        self._compress = compress
        self._rank = rank
        self._spread_files = max(1, (_DISTANT_SPREAD_FILES if distant else _SPREAD_FILES) // ranks)
        self._known: list[_Known] = []

    def __bool__(self) -> bool:
        return bool(self._known)

    def forget(self) -> None:
        self._known = []

    def adopt(self, store: Store) -> None:
        """Learn the files of a step that another process wrote."""
        with suppress(OSError, TensorkeepError):
            for file in index.data_files(store, self._rank):
                stamp, found = store.stamp(file.name), index.header_of(store, file.name)
                if found.checksum == file.checksum and found.description.chunk_size == CHUNK_BYTES:
                    self._known.append(_Known(store, file.name, stamp, found, trusted=False))

    def remember(self, store: Store, names: Sequence[str], files: Sequence[FilePlan]) -> None:
        self.forget()
        with suppress(OSError):
            for name, file in zip(names, files, strict=False):
                linked = file.linked if isinstance(file, _Linked) else None
                found = linked or header.parse(memoryview(file.header))
                self._known.append(_Known(store, name, store.stamp(name), found, trusted=True))

    def files(self, encoded: Encoded) -> list[FilePlan]:
        tensors = encoded.manifest.tensors
        entries = [
            plan.whole(item, stored, self._compress) for item, stored in zip(encoded.items, tensors, strict=True)
        ]
        unchanged = self._unchanged(entries)
        changed = [number for number in range(len(entries)) if number not in unchanged]
        files: list[FilePlan] = []
        for position, numbers in _by_value(unchanged).items():
            known = self._known[position]
            if len(numbers) == len(known.header.entries) and _can_share(known):
                for number in numbers:
                    tensors[number].pieces = [Piece(entries[number].name, len(files))]
                    del unchanged[number]
                files.append(_Linked([entries[number] for number in numbers], self._compress, known))
        if self._known:
            # Small ones go apart, since a counter may stand still by chance, and would take a large file with it.
            groups = _by_value({number: entries[number].run.size >= _WORTH_A_FILE for number in sorted(unchanged)})
            worthy = [group for group in groups.values() if _size(entries, group) >= _WORTH_A_FILE]
            apart = {number for group in worthy for number in group}
            layout = [sorted({*changed, *unchanged} - apart), *worthy]
        else:
            layout = list(_spread(entries, self._spread_files))
        for group in layout:
            files += plan.data_files(encoded, group, None, self._compress, len(files))
        return files

    def _unchanged(self, entries: list[Planned]) -> dict[int, int]:
        """For each entry whose bytes are in a known file, that file's position."""
        homes = {name: position for position, known in enumerate(self._known) for name in known.header.entries}
        found: dict[int, int] = {}

        def compare(number: int) -> int | None:
            entry = entries[number]
            return number if _is_same(entry, self._known[homes[entry.name]].header) else None

        def note(number: int | None) -> None:
            if number is not None:
                found[number] = homes[entries[number].name]

        shared = []
        for number, entry in enumerate(entries):
            if entry.name in homes and entry.run.content.any_thread and entry.run.size >= _WORTH_A_FILE:
                shared.append(number)
            elif entry.name in homes:
                note(compare(number))
        threads = min(workers.cores(), len(shared), 16)
        workers.run(shared, compare, note, threads=threads, ahead=len(shared))
        return found


def _is_same(entry: Planned, known: Header) -> bool:
    old, size, content = known.entries[entry.name], entry.run.size, entry.run.content
    if known.packings.get(entry.name, old).size != size:
        return False
    if not entry.name.startswith(paths.RESERVED) and (old.dtype, old.shape) != (entry.tag, entry.shape):
        return False
    buffer, digests = np.empty(min(size, CHUNK_BYTES), np.uint8), known.digests[entry.name]
    for number, start in enumerate(range(0, size, CHUNK_BYTES)):
        chunk = content.lend(start, min(CHUNK_BYTES, size - start))
        if chunk is None:
            content.fill(start, chunk := buffer[: size - start])
        if header.digest(chunk) != digests[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]:
            content.let_go()
            return False
    return True


def _can_share(known: _Known) -> bool:
    if known.header.data_size < _WORTH_A_FILE:
        return False
    try:
        sound = known.trusted or index.is_sound(known.store, known.name, known.header.checksum)
        return sound and known.store.stamp(known.name) == known.stamp
    except (OSError, TensorkeepError):
        return False


def _spread(entries: list[Planned], files: int) -> Iterator[list[int]]:
    """Tensors of one size, in one part of the state, tend to be frozen or trained together."""
    total = _size(entries, range(len(entries)))
    share, rest = total // files, []
    kinds = {number: (entry.run.path.rpartition("/")[0], entry.run.size) for number, entry in enumerate(entries)}
    kinds = {number: (path.partition("/")[0], size) for number, (path, size) in kinds.items()}
    for (_, size), numbers in _by_value(kinds).items():
        if total < _SPREAD_FROM or size * len(numbers) < share // 2:
            rest += numbers
            continue
        count = max(1, share // size)
        yield from (numbers[start : start + count] for start in range(0, len(numbers), count))
    yield sorted(rest)


def _size(entries: list[Planned], numbers: Sequence[int]) -> int:
    return sum(entries[number].run.size for number in numbers)


def _by_value(mapping: Mapping[int, K]) -> dict[K, list[int]]:
    groups: dict[K, list[int]] = {}
    for number, key in mapping.items():
        groups.setdefault(key, []).append(number)
    return groups
