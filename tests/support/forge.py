"""Takes files apart and writes them again with valid checksums, from the format's description alone."""

import json
from dataclasses import dataclass

import numpy as np
import xxhash

from support.compare import dumps

CHECKSUM_AT = 8 + len('{"__metadata__":{"tensorkeep.checksum":"')


@dataclass
class Parts:
    metadata: dict
    description: dict
    manifest: dict | None
    entries: dict
    data: bytes

    @classmethod
    def of(cls, file):
        end = 8 + int.from_bytes(file[:8], "little")
        entries = json.loads(file[8:end])
        metadata = entries.pop("__metadata__")
        description, manifest = (json.loads(metadata.pop(f"tensorkeep.{key}", "null")) for key in ("file", "manifest"))
        return cls(metadata, description, manifest, entries, file[end:])

    def header(self):
        metadata = {**self.metadata, "tensorkeep.checksum": "0" * 32, "tensorkeep.file": json.dumps(self.description)}
        if self.manifest is not None:
            text = self.manifest if isinstance(self.manifest, str) else json.dumps(self.manifest)
            metadata["tensorkeep.manifest"] = text
        return seal(json.dumps({"__metadata__": metadata, **self.entries}, separators=(",", ":")).encode())

    def file(self):
        return self.header() + self.data

    def node(self, tag, kind=None):
        rows = (node for node in self.manifest["nodes"] if isinstance(node, list))
        return next(node for node in rows if node[0] == tag and kind in (None, node[1]))


def seal(text):
    """A header's JSON with its length in front, its padding and its checksum."""
    text += b" " * (-(8 + len(text)) % 4096)
    raw = len(text).to_bytes(8, "little") + text
    before, after = raw[:CHECKSUM_AT], raw[CHECKSUM_AT + 32 :]
    return before + xxhash.xxh3_128_hexdigest(before + after).encode() + after


def with_nodes(nodes):
    """A file with no tensors, whose root is the last of `nodes`."""
    parts = Parts.of(dumps(None))
    parts.manifest.update(nodes=nodes, root=len(nodes) - 1)
    return parts.file()


def sparse_checkpoint(path, size):
    """A valid checkpoint of `size` zeros, as a hole in the file, and then a small array."""
    chunk, small = 4 << 20, np.array([1, 2, 3], np.uint8)
    size -= size % chunk
    parts = Parts.of(dumps({"large": np.zeros(4096, np.uint8), "small": small}))
    parts.manifest["tensors"][0][1] = [size]
    parts.entries["large"].update(shape=[size], data_offsets=[0, size])
    parts.entries["small"].update(data_offsets=[size, size + 3])
    zeros = xxhash.xxh3_128_hexdigest(bytes(chunk))
    parts.metadata["tensorkeep.chunks"] = zeros * (size // chunk) + xxhash.xxh3_128_hexdigest(small)
    with open(path, "wb") as file:
        file.write(parts.header())
        file.seek(size, 1)
        file.write(small)
