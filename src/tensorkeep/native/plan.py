"""Lays stored tensors out as entries of one file or of several. Every size is known before any byte."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tensorkeep import dtypes
from tensorkeep.arrays.base import host_bytes
from tensorkeep.format import container, header, limits, paths
from tensorkeep.format import manifest as manifests
from tensorkeep.format.check import PIECE_ALIGNMENT
from tensorkeep.format.container import Entry
from tensorkeep.format.manifest import MAPPINGS, Blob, Composite, Manifest, Piece, Stored
from tensorkeep.memory import BLOCK, round_up
from tensorkeep.stores.base import Writer
from tensorkeep.strides import Shape
from tensorkeep.transfer import writes
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.writes import Run
from tensorkeep.tree.encode import Encoded, Item

SMALLEST_FILE = 2 * BLOCK  # a header and one block of data
_LONGEST_IN_HEADER = 1 << 20  # of a nested state's manifest
_MANIFEST_ENTRY = paths.RESERVED + "manifest"
# Upper bounds on the header's text: its fixed part, and an entry's beside its name and shape.
_HEADER_OVERHEAD = 512
_ENTRY_OVERHEAD = 96


class _Planned(NamedTuple):
    name: str
    tag: str
    shape: Shape
    run: Run


@dataclass
class FilePlan:
    header: bytearray
    entries: list[Run]
    size: int
    checksum: str = ""  # of the header, once the file is written

    def write(self, writer: Writer, meter: Meter) -> None:
        writes.write_file(writer, len(self.header), self.entries, self._seal, meter)

    def _seal(self, digests: bytes) -> bytearray:
        self.checksum = header.seal(self.header, digests)
        return self.header


def single_file(encoded: Encoded, metadata: dict[str, str]) -> FilePlan:
    planned = list(map(_whole, encoded.items, encoded.manifest.tensors))
    for entry, stored in zip(planned, encoded.manifest.tensors, strict=True):
        stored.pieces = [Piece(entry.name)]
    return _file(planned, metadata, encoded.manifest)


def manifest_file(manifest: Manifest, metadata: dict[str, str]) -> FilePlan:
    return _file([], metadata, manifest)


def data_files(encoded: Encoded, limit: int) -> list[FilePlan]:
    """Fill files of at most `limit` bytes in order. Only a tensor that no file could hold is cut."""
    limit = max(limit, SMALLEST_FILE)
    files: list[list[_Planned]] = []
    text = data = 0
    for item, stored in zip(encoded.items, encoded.manifest.tensors, strict=True):
        stored.pieces = []
        for entry in _pieces(item, stored, limit):
            text, data = text + _header_cost(entry), data + entry.run.size
            if not files or _file_size(text, data) > limit or _file_size(text, 0) > limits.HEADER_BYTES:
                files.append([])
                text, data = _header_cost(entry), entry.run.size
            files[-1].append(entry)
            stored.pieces.append(Piece(entry.name, len(files) - 1, entry.run.start))
    return [_file(planned, {}, None) for planned in files]


def _whole(item: Item, stored: Stored) -> _Planned:
    run = Run(item.name, item.content, 0, item.content.nbytes)
    if item.role != "tensor":
        return _raw(paths.reserved_name(item.role, item.name), run)
    typed = container.entry_type(dtypes.lookup(stored.dtype), stored.shape)
    return _Planned(item.name, *typed, run) if typed else _raw(paths.reserved_name("raw", item.name), run)


def _raw(name: str, run: Run) -> _Planned:
    return _Planned(name, "U8", (run.size,), run)


def _pieces(item: Item, stored: Stored, limit: int) -> Iterator[_Planned]:
    whole = _whole(item, stored)
    total = whole.run.size
    if total <= PIECE_ALIGNMENT or _file_size(_header_cost(whole), total) <= limit:
        yield whole
        return

    def piece(start: int, size: int) -> _Planned:
        return _raw(
            paths.reserved_name(f"{item.role}-piece-{start}", item.name), whole.run._replace(start=start, size=size)
        )

    room = limit - _file_size(_header_cost(piece(total, limit)), 0)
    size = max(room - room % PIECE_ALIGNMENT, PIECE_ALIGNMENT)
    for start in range(0, total, size):
        yield piece(start, min(size, total - start))


def _header_cost(entry: _Planned) -> int:
    checksums = 2 * header.DIGEST_BYTES * header.chunk_count(entry.run.size, header.CHUNK_BYTES)
    return _ENTRY_OVERHEAD + len(msgspec.json.encode((entry.name, entry.shape))) + checksums


def _file_size(text: int, data: int) -> int:
    return round_up(_HEADER_OVERHEAD + text) + data


def _file(planned: list[_Planned], metadata: dict[str, str], manifest: Manifest | None) -> FilePlan:
    # With no holes allowed, this order aligns each entry as well as its own length is aligned.
    planned = sorted(planned, key=lambda entry: -min(BLOCK, entry.run.size & -entry.run.size or BLOCK))
    text, manifest_entry = None if manifest is None else manifests.encode(manifest), None
    if manifest and text and len(text) > _LONGEST_IN_HEADER and not _is_flat(manifest):
        content = host_bytes(text.ljust(round_up(len(text))))
        manifests.check_size(content.nbytes)
        planned.insert(0, _raw(_MANIFEST_ENTRY, Run("manifest", content, 0, content.nbytes)))
        text, manifest_entry = None, _MANIFEST_ENTRY
    entries, offset = {}, 0
    for entry in planned:
        entries[entry.name] = Entry(entry.tag, entry.shape, (offset, offset + entry.run.size))
        offset += entry.run.size
    draft = header.draft(entries, metadata, text, manifest_entry)
    return FilePlan(draft, [entry.run for entry in planned], len(draft) + offset)


def _is_flat(manifest: Manifest) -> bool:
    """Whether it is a state dict in one file, every entry of which stock loaders take for a weight."""
    nodes, root = manifest.nodes, manifest.nodes[manifest.root]
    if manifest.files is not None or type(root) is not Composite or root.kind not in MAPPINGS:
        return False
    values = (nodes[index] for index in root.values)
    tensors = (nodes[v.args[0]] if type(v) is Composite and v.kind in manifests.DRESSED else v for v in values)
    return all(type(node) is manifests.Tensor for node in tensors) and not any(type(n) is Blob for n in nodes)
