"""Lays stored tensors out as entries of one file or of several. Every size, or its bound, is known before any byte."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import msgspec

from tensorkeep import dtypes
from tensorkeep.arrays.base import host_bytes
from tensorkeep.format import codec, container, header, limits, paths
from tensorkeep.format import manifest as manifests
from tensorkeep.format.check import PIECE_ALIGNMENT
from tensorkeep.format.container import Entry
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.format.manifest import MAPPINGS, Blob, Composite, Manifest, Piece, Stored
from tensorkeep.memory import BLOCK, collector_paused, round_up
from tensorkeep.stores.base import Store, Writer
from tensorkeep.strides import Shape
from tensorkeep.transfer import resend, writes
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.snapshot import Staging
from tensorkeep.transfer.writes import Run, Written
from tensorkeep.tree.encoded import Encoded, Item

SMALLEST_FILE = 2 * BLOCK  # a header and one block of data
_LONGEST_IN_HEADER = 1 << 20  # of a nested state's manifest
_MANIFEST_ENTRY = paths.RESERVED + "manifest"
# Upper bounds on the header's text: its fixed part, and an entry's beside its name and shape.
_HEADER_OVERHEAD = 512
_ENTRY_OVERHEAD = 96


class Planned(NamedTuple):
    """An entry."""

    name: str
    tag: str
    shape: Shape
    run: Run


class FilePlan:
    """`size` is an upper bound until a compressed file has been written."""

    def __init__(self, entries: list[Planned], contents: header.Contents) -> None:
        self.entries = entries
        self.exact = not contents.compressed
        self._contents = contents
        self._runs = [entry.run for entry in entries]
        sizes = [entry.run.size for entry in entries]
        self.header = self._draft(sizes, None if self.exact else self._chunk_sizes())
        self.size = len(self.header) + sum(sizes)
        self.checksum = ""  # of the header, once the file is written

    def work(self, ordered: bool) -> int:
        """The bytes that writing it counts as progress. Where they go only in order, the entries pass twice."""
        return 2 * self.size - len(self.header) if ordered else self.size

    def write(self, writer: Writer, meter: Meter) -> None:
        writes.write_file(writer, len(self.header), self._runs, self._seal, meter)

    def put(self, store: Store, name: str, like: str, meter: Meter) -> None:
        resend.put(store, name, self, like, meter)

    def _chunk_sizes(self) -> list[int]:
        return [min(CHUNK_BYTES, run.size - at) for run in self._runs for at in range(0, run.size, CHUNK_BYTES)]

    def _draft(self, sizes: list[int], chunks: list[int] | None, length: int = 0) -> bytearray:
        entries, offset = {}, 0
        for entry, size in zip(self.entries, sizes, strict=True):
            entries[entry.name] = Entry(entry.tag, entry.shape if self.exact else (size,), (offset, offset + size))
            offset += size
        packing = None if chunks is None else list(zip(chunks, self._chunk_sizes(), strict=True))
        return header.draft(entries, self._contents, packing, length)

    def _seal(self, written: Written) -> bytearray:
        if not self.exact:
            chunks = iter(written.sizes)
            sizes = [sum(islice(chunks, header.chunk_count(run.size, CHUNK_BYTES))) for run in self._runs]
            self.header = self._draft(sizes, written.sizes, len(self.header))
            self.size = len(self.header) + sum(sizes)
        self.checksum = header.seal(self.header, written.digests)
        return self.header


def snapshot(encoded: Encoded, staging: Staging) -> Encoded:
    """The same, with contents that the caller can no longer change."""
    copies = staging.snapshot([item.content for item in encoded.items])
    return encoded._replace(items=[item._replace(content=one) for item, one in zip(encoded.items, copies, strict=True)])


@collector_paused()
def single_file(encoded: Encoded, metadata: dict[str, str], compress: bool = False) -> FilePlan:
    planned = []
    for item, stored in zip(encoded.items, encoded.manifest.tensors, strict=True):
        planned.append(whole(item, stored, compress))
        stored.pieces = [Piece(planned[-1].name)]
    return file_of(planned, compress, metadata, encoded.manifest)


@collector_paused()
def data_files(
    encoded: Encoded, numbers: Iterable[int], limit: int | None, compress: bool, first_file: int = 0
) -> list[FilePlan]:
    """Fill files of at most `limit` bytes with some stored tensors. Only one that no file could hold is cut."""
    limit = max(limit or limits.SIZE, SMALLEST_FILE)
    files: list[list[Planned]] = []
    text = data = 0
    for number in numbers:
        stored = encoded.manifest.tensors[number]
        stored.pieces = []
        for entry in _pieces(encoded.items[number], stored, limit, compress):
            text, data = text + _header_cost(entry), data + entry.run.size
            if not files or _file_size(text, data) > limit or _file_size(text, 0) > limits.HEADER_BYTES:
                files.append([])
                text, data = _header_cost(entry), entry.run.size
            files[-1].append(entry)
            stored.pieces.append(Piece(entry.name, first_file + len(files) - 1, entry.run.start))
    return [file_of(planned, compress) for planned in files]


def whole(item: Item, stored: Stored, compress: bool) -> Planned:
    run, dtype = Run(item.name, item.content, 0, item.content.nbytes), dtypes.lookup(stored.dtype)
    if compress:
        run = run._replace(planes=codec.planes_for(dtype.name, dtype.itemsize))
    if item.role != "tensor" or compress:
        return _raw(item.role, run)
    typed = container.entry_type(dtype, stored.shape)
    return Planned(item.name, *typed, run) if typed else _raw("raw", run)


def file_of(
    planned: list[Planned],
    compress: bool,
    metadata: dict[str, str] | None = None,
    manifest: Manifest | None = None,
    *,
    own_values: bool = False,
) -> FilePlan:
    # With no holes allowed, this order aligns each entry as well as its own length is aligned.
    planned = sorted(planned, key=lambda entry: -min(BLOCK, entry.run.size & -entry.run.size or BLOCK))
    text, manifest_entry = None if manifest is None else manifests.encode(manifest), None
    if manifest and text and len(text) > _LONGEST_IN_HEADER and not _is_flat(manifest):
        content = host_bytes(text.ljust(round_up(len(text))))
        manifests.check_size(content.nbytes)
        planned.insert(
            0, Planned(_MANIFEST_ENTRY, "U8", (content.nbytes,), Run("manifest", content, 0, content.nbytes))
        )
        text, manifest_entry = None, _MANIFEST_ENTRY
    distributed = bool(manifest and manifest.ranks)
    return FilePlan(planned, header.Contents(metadata or {}, text, manifest_entry, compress, distributed, own_values))


def _raw(role: str, run: Run) -> Planned:
    return Planned(paths.reserved_name(role, run.path, bool(run.planes)), "U8", (run.size,), run)


def _pieces(item: Item, stored: Stored, limit: int, compress: bool) -> Iterator[Planned]:
    entry = whole(item, stored, compress)
    total = entry.run.size
    if total <= PIECE_ALIGNMENT or _file_size(_header_cost(entry), total) <= limit:
        yield entry
        return

    def piece(start: int, size: int) -> Planned:
        return _raw(paths.piece_role(item.role, start), entry.run._replace(start=start, size=size))

    room = limit - _file_size(_header_cost(piece(total, limit)), 0)
    size = max(room - room % PIECE_ALIGNMENT, PIECE_ALIGNMENT)
    for start in range(0, total, size):
        yield piece(start, min(size, total - start))


def _header_cost(entry: Planned) -> int:
    for_each_chunk = 2 * (header.DIGEST_BYTES + (header.PACKING_BYTES if entry.run.planes else 0))
    chunks = for_each_chunk * header.chunk_count(entry.run.size, CHUNK_BYTES)
    return _ENTRY_OVERHEAD + len(msgspec.json.encode((entry.name, entry.shape))) + chunks


def _file_size(text: int, data: int) -> int:
    return round_up(_HEADER_OVERHEAD + text) + data


def _is_flat(manifest: Manifest) -> bool:
    """Whether it is a state dict in one file, every entry of which stock loaders take for a weight."""
    nodes, root = manifest.nodes, manifest.nodes[manifest.root]
    if manifest.files is not None or type(root) is not Composite or root.kind not in MAPPINGS:
        return False
    values = (nodes[index] for index in root.values)
    tensors = (nodes[v.args[0]] if type(v) is Composite and v.kind in manifests.DRESSED else v for v in values)
    return all(type(node) is manifests.Tensor for node in tensors) and not any(type(n) is Blob for n in nodes)
