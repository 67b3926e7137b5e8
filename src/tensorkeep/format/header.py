"""Our part of a safetensors header: the checksums, the description of the file, and the manifest.

A header's length depends on the plan alone, so entries can be written before their checksums are known.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import xxhash

from tensorkeep._version import __version__
from tensorkeep.errors import CorruptError, FormatError, LimitError, quote
from tensorkeep.format import codec, container, limits
from tensorkeep.format.container import LENGTH_BYTES, METADATA, Entry
from tensorkeep.memory import BLOCK, Bytes, round_up

VERSION = 1
FEATURES: frozenset[str] = frozenset({"compression", "ranks"})  # what this release understands under `requires`
HASH = "xxh3-128"
DIGEST_BYTES = 16
PACKING_BYTES = 8  # a compressed chunk's two sizes
# Large enough for one request to keep a disk busy, small enough to be hashed while in the CPU's cache.
CHUNK_BYTES = 4 << 20
KEY_PREFIX = "tensorkeep."
STEP = KEY_PREFIX + "step"  # what a series keeps with each step

_CHECKSUM, _CHUNKS, _FILE, _MANIFEST = (KEY_PREFIX + key for key in ("checksum", "chunks", "file", "manifest"))
_SIZES = KEY_PREFIX + "sizes"
_PACKING = struct.Struct(">II")
# Two marks that share no byte, so that one flipped bit leaves the other to say that the file is ours.
_FIRST_MARK = f'{{"{METADATA}":{{"{_CHECKSUM}":"'.encode()
_SECOND_MARK = re.compile(rf'[{{,]\s*"{re.escape(_FILE)}"\s*:\s*"'.encode())
_CHECKSUM_AT = LENGTH_BYTES + len(_FIRST_MARK)
_CHECKSUM_END = _CHECKSUM_AT + 2 * DIGEST_BYTES
_CHUNKS_AT = _CHECKSUM_END + len(f'","{_CHUNKS}":"')
_CHUNK_SIZES = frozenset(1 << power for power in range(12, 25))
MARK_END = _CHECKSUM_AT


class _Needs(msgspec.Struct):
    """The fields that every version of the format has."""

    version: int
    writer: str
    requires: list[str]


class Description(_Needs, omit_defaults=True):
    hash: str
    chunk_size: int
    codec: str
    manifest_entry: str | None = None
    format_is_users: bool = False  # whether the caller's metadata has the key "format"
    own_values: bool = False  # whether its manifest is only that of one rank's own values


class Contents(NamedTuple):
    """What a header says apart from its entries."""

    metadata: dict[str, str]
    manifest: bytes | None
    manifest_entry: str | None
    compressed: bool
    distributed: bool = False
    own_values: bool = False


class Packing(NamedTuple):
    """An entry of a compressed file."""

    size: int  # decoded
    bounds: list[int]  # where in the entry each chunk starts, and the last one ends


@dataclass
class Header:
    size: int  # with the length in front: where the data starts
    data_size: int
    checksum: str
    description: Description
    metadata: dict[str, str]  # the caller's
    entries: dict[str, Entry]
    digests: dict[str, bytes]  # for each entry, those of its chunks in a row
    packings: dict[str, Packing]  # empty unless it is compressed
    manifest: str | None
    step: str | None


def digest(data: Bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]


def chunk_count(size: int, chunk_size: int) -> int:
    return -(-size // chunk_size)


def draft(
    entries: dict[str, Entry], contents: Contents, packed: Sequence[tuple[int, int]] | None = None, size: int = 0
) -> bytearray:
    """A header of at least `size`, with zeros for its checksums. `packed` has each chunk's stored and decoded size."""
    metadata, manifest, manifest_entry, compressed, distributed, own_values = contents
    requires, name = (["compression"], codec.NAME) if compressed else ([], "none")
    requires += ["ranks"] if distributed else []
    writer, has_format = f"tensorkeep {__version__}", "format" in metadata
    description = Description(
        VERSION, writer, requires, HASH, CHUNK_BYTES, name, manifest_entry, has_format, own_values
    )
    chunks = sum(chunk_count(entry.size, CHUNK_BYTES) for entry in entries.values()) if packed is None else len(packed)
    fields = {
        _CHECKSUM: "00" * DIGEST_BYTES,
        _CHUNKS: "00" * DIGEST_BYTES * chunks,
        _FILE: msgspec.json.encode(description).decode(),
        **({} if packed is None else {_SIZES: "".join(_PACKING.pack(*sizes).hex() for sizes in packed)}),
        **({} if manifest is None else {_MANIFEST: manifest.decode()}),
        **metadata,
    }
    fields.setdefault("format", "pt")  # transformers refuses a file without it
    text = msgspec.json.encode({METADATA: fields, **entries})
    length = max(round_up(LENGTH_BYTES + len(text)), size) - LENGTH_BYTES
    if length > limits.HEADER_BYTES:
        raise LimitError(
            f"the header would take {length:,} bytes, and safetensors' limit is {limits.HEADER_BYTES:,}. "
            "Pass max_file_size= to spread the tensors over a folder, and keep metadata= small."
        )
    return bytearray(length.to_bytes(LENGTH_BYTES, "little") + text.ljust(length))


def seal(header: bytearray, digests: bytes | bytearray) -> str:
    """Put the checksums into a draft, and return the header's own."""
    header[_CHUNKS_AT : _CHUNKS_AT + 2 * len(digests)] = digests.hex().encode()
    checksum = _checksum(memoryview(header))
    header[_CHECKSUM_AT:_CHECKSUM_END] = checksum.encode()
    return checksum


def could_be_start(start: bytes) -> bool:
    """Whether this could be all that is left of a file of ours, cut before the end of its first mark."""
    length = start[:LENGTH_BYTES]
    end = LENGTH_BYTES + int.from_bytes(length, "little")
    padded = end % min(BLOCK, 1 << 8 * len(length)) == 0 and end <= limits.HEADER_BYTES
    return padded and _FIRST_MARK.startswith(start[LENGTH_BYTES:])


def is_ours(raw: memoryview) -> bool:
    return raw[LENGTH_BYTES:MARK_END] == _FIRST_MARK or _SECOND_MARK.search(raw) is not None


def parse(raw: memoryview) -> Header:
    """Check a header, given with its length in front. Nothing in it counts until its checksum has passed."""
    checksum = _checksum(raw)
    if raw[_CHECKSUM_AT:_CHECKSUM_END] != checksum.encode():
        raise CorruptError(
            "the header is damaged (it fails its checksum). Use another copy of the checkpoint. If another "
            'tool rewrote this file and kept its metadata, format="safetensors" reads its entries unchecked.'
        )
    fields, unparsed = container.split(raw[LENGTH_BYTES:])
    try:
        description = _describe(fields.get(_FILE, ""))
        digests = bytes.fromhex(fields[_CHUNKS])
        packed = None if description.codec == "none" else list(_PACKING.iter_unpack(bytes.fromhex(fields[_SIZES])))
    except (ValueError, KeyError, struct.error, RecursionError):
        raise container.malformed("its description or its checksums cannot be read") from None
    entries = container.parse_entries(unparsed)
    size = container.data_size(entries.values())
    metadata = users_metadata(fields)
    if not description.format_is_users:
        metadata.pop("format", None)
    packings = {} if packed is None else _packings(packed, entries, description.chunk_size)
    by_entry = _share_out(digests, packings or entries, description.chunk_size)
    manifest, step = fields.get(_MANIFEST), fields.get(STEP)
    return Header(len(raw), size, checksum, description, metadata, entries, by_entry, packings, manifest, step)


def users_metadata(fields: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in fields.items() if not key.startswith(KEY_PREFIX)}


def _checksum(raw: memoryview) -> str:
    hasher = xxhash.xxh3_128(raw[:_CHECKSUM_AT])
    hasher.update(raw[_CHECKSUM_END:])
    return hasher.hexdigest()


def _describe(text: str) -> Description:
    needs = msgspec.json.decode(text, type=_Needs)
    unknown = [f"the feature {quote(name)}" for name in needs.requires if name not in FEATURES][:10]
    if needs.version != VERSION:
        unknown.append(f"format version {needs.version}")
    if not unknown:
        description = msgspec.json.decode(text, type=Description)
        if description.chunk_size not in _CHUNK_SIZES:
            raise ValueError("chunk size")
        if description.hash == HASH and description.codec in ("none", codec.NAME):
            return description
        unknown.append(f"the hash {quote(description.hash)} with the codec {quote(description.codec)}")
    raise FormatError(
        f"reading this file takes {' and '.join(unknown)}, which tensorkeep {__version__} lacks. "
        f"It was written by {quote(needs.writer)}: upgrade tensorkeep."
    )


def _packings(packed: list[tuple[int, int]], entries: dict[str, Entry], chunk_size: int) -> dict[str, Packing]:
    found, chunks = {}, iter(packed)
    for name, entry in entries.items():
        size, bounds = 0, [0]
        while bounds[-1] < entry.size and size % chunk_size == 0:
            stored, decoded = next(chunks, (0, 0))
            if not 0 < stored <= decoded <= min(chunk_size, stored * codec.MOST_SHRINKAGE):
                break
            size += decoded
            bounds.append(bounds[-1] + stored)
        if bounds[-1] != entry.size:
            raise container.malformed(f"the sizes of the chunks of {quote(name)} do not add up")
        found[name] = Packing(size, bounds)
    return found


def _share_out(digests: bytes, entries: dict[str, Entry] | dict[str, Packing], chunk_size: int) -> dict[str, bytes]:
    shares, start = {}, 0
    for name, entry in entries.items():
        stop = start - entry.size // -chunk_size * DIGEST_BYTES
        shares[name], start = digests[start:stop], stop
    if start != len(digests):
        raise container.malformed("it does not have one checksum for each chunk")
    return shares
