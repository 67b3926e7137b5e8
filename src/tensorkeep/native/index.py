"""Reads what one file of ours says about itself. Nothing is believed before its checksum has passed."""

from contextlib import closing, suppress

import numpy as np

from tensorkeep.errors import CorruptError, FormatError, quote
from tensorkeep.format import container, header, limits, paths, strangers
from tensorkeep.format import manifest as manifests
from tensorkeep.format.check import check
from tensorkeep.format.header import Header
from tensorkeep.format.manifest import DataFile, Manifest, malformed
from tensorkeep.format.schedule import CircularError
from tensorkeep.native import folder
from tensorkeep.stores.base import Reader, Store
from tensorkeep.transfer import gather, reads
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Extent


def read_header(prefix: Prefix) -> Header:
    for _ in range(reads.REFETCHES if prefix.reader.distant else 0):
        with suppress(CorruptError):
            return _read_header(prefix)
        prefix.reader.forget()
        prefix = Prefix(prefix.reader)
    return _read_header(prefix)


def _read_header(prefix: Prefix) -> Header:
    if not prefix.is_ours():  # only in a folder, where the name says that it should be
        raise CorruptError(str(strangers.explain(bytes(prefix.first(strangers.LOOK_BYTES)))))
    raw = prefix.header()
    if raw is not None:
        return header.parse(raw)
    length, size = prefix.declared_length(), prefix.reader.size
    if size is not None and length <= limits.HEADER_BYTES and size <= container.LENGTH_BYTES + length:
        raise CorruptError(
            f"the file is cut short within its header, after {size:,} bytes, or the header's length is damaged. "
            "Copy it again."
        )
    raise CorruptError("the header's length is damaged. Use another copy of the checkpoint.")


def extent_of(reader: Reader, found: Header, name: str) -> Extent:
    entry = found.entries.get(name)
    if entry is None:
        raise malformed(f"the entry {quote(name)} is missing")
    (start, stop), path = entry.data_offsets, paths.entry_path(name)
    extent = Extent(path, reader, found.size + start, stop - start, found.description.chunk_size, found.digests[name])
    if found.packings and found.packings[name].size != extent.size:  # some chunk has shrunk
        if not name.startswith(paths.RESERVED):
            raise malformed(f"the entry {quote(name)} is compressed under a tensor's own name")
        extent.size, extent.bounds = found.packings[name]
    return extent


def read_manifest(reader: Reader, found: Header) -> Manifest:
    name = found.description.manifest_entry
    if name is None:
        if found.manifest is None:
            raise _only_data_file()
        return manifests.decode(found.manifest)
    extent = extent_of(reader, found, name)
    if extent.offset != found.size or extent.bounds:
        raise container.malformed("the manifest is not the first entry, or is compressed")
    manifests.check_size(extent.size)
    text = np.empty(extent.size, np.uint8)
    if reads.survey(gather.gather_range([extent], 0, text), Meter()):
        raise CorruptError("the manifest is damaged or cut short. Use another copy of the checkpoint.")
    return manifests.decode(text.data)


def read_checked_manifest(reader: Reader, found: Header, count: int | None = None) -> Manifest:
    """`count` is for a rank's own manifest: the number of that rank's files."""
    manifest = read_manifest(reader, found)
    if count is None and found.description.own_values:
        raise _only_data_file()
    try:
        check(manifest)
    except CircularError:
        raise malformed("a value is among its own arguments") from None
    check_names(manifest.files or [])
    pieces = [(piece.file, piece.entry) for tensor in manifest.tensors for piece in tensor.pieces]
    count = count or (1 if manifest.files is None else len(manifest.files))
    # Two tensors in one entry would let a small file claim any amount of memory.
    if len({*pieces} - {(0, found.description.manifest_entry)}) < len(pieces) or any(n >= count for n, _ in pieces):
        raise malformed("its pieces share an entry, or lie in no file")
    return manifest


def header_of(store: Store, name: str) -> Header:
    with closing(store.open(name)) as reader:
        return read_header(Prefix(reader))


def data_files(store: Store, rank: int | None = None) -> list[DataFile]:
    """Those that a folder's manifest names now: all, or one rank's."""
    try:
        reader = store.open(folder.MANIFEST)
    except FileNotFoundError:
        return []
    with closing(reader):
        manifest = read_manifest(reader, read_header(Prefix(reader)))
    files, counts = manifest.files or [], manifest.ranks
    check_names(files)
    return files if rank is None or not (counts or rank) else files[sum(counts[:rank]) : sum(counts[: rank + 1])]


def check_names(files: list[DataFile]) -> None:
    names = {file.name for file in files}
    if len(names) < len(files) or not all(map(folder.data_token, names)):
        raise malformed("it names a file that is not a data file of its own folder")


def is_sound(store: Store, name: str, checksum: str) -> bool:
    """Read all of a data file."""
    with closing(store.open(name)) as reader:
        found = read_header(Prefix(reader))
        extents = [extent_of(reader, found, entry) for entry in found.entries]
        whole = found.checksum == checksum and reader.size == found.size + found.data_size
        return whole and not reads.survey((one for each in extents for one in reads.cut(each, 0, each.size)), Meter())


def _only_data_file() -> FormatError:
    return FormatError("this is one data file of a checkpoint folder. Give the path of the folder.")
