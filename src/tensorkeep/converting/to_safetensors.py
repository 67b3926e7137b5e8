"""Plain safetensors files, and the sharded model folder that Hugging Face's libraries read.

The names of a folder's shards are fixed by convention, so new ones cannot be written beside old ones under their
own names. They go under passing names, an index of those is the commit, and only then do they take the usual ones.
"""

import json
import os
import re
from collections.abc import Mapping

import msgspec

from tensorkeep.arrays.base import Array
from tensorkeep.converting import to_native
from tensorkeep.converting.flat import Target
from tensorkeep.converting.streamed import Streamed
from tensorkeep.errors import FormatError, LimitError
from tensorkeep.format import container, header, limits, paths
from tensorkeep.memory import BLOCK
from tensorkeep.native import commit, plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import Store
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.resend import Writable
from tensorkeep.transfer.sequence import Sequential

LONE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}(\.[0-9a-f]{16})?\.safetensors")
_ALIGNMENT = 8
# Upper bounds on a header's text beside names, shapes and metadata: plain, and with our manifest and checksums.
_FIXED_COST = {False: 64, True: 512 + BLOCK}
_ENTRY_COST = {False: 96, True: 224}

Entries = Mapping[str, Array]


def _objection(name: str, array: Streamed) -> str | None:
    if name == container.METADATA or name.startswith(paths.RESERVED):
        return "the name is reserved"
    return None if container.entry_type(array.dtype, array.shape) else f"a tensor of dtype {array.dtype.label}"


TARGET = Target("safetensors", "tensor", _objection)


def plain_file(entries: Entries, metadata: dict[str, str]) -> Writable:
    # The widest come first, as in stock files, so that each is aligned for its dtype.
    ordered = sorted(entries, key=lambda name: -entries[name].dtype.itemsize)
    described, offset = {}, 0
    for name in ordered:
        array = entries[name]
        typed = container.entry_type(array.dtype, array.shape)
        assert typed
        described[name] = container.Entry(*typed, (offset, offset + array.nbytes))
        offset += array.nbytes
    text = msgspec.json.encode({container.METADATA: metadata, **{name: described[name] for name in entries}})
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > limits.HEADER_BYTES:
        raise LimitError(f"the header would take {len(text):,} bytes, past safetensors' limit. Use max_file_size=.")
    return Sequential([len(text).to_bytes(container.LENGTH_BYTES, "little") + text, *map(entries.__getitem__, ordered)])


class ModelFolder:
    """Planned in full when it is made."""

    def __init__(
        self, entries: Entries, metadata: dict[str, str], limit: int | None, *, checksums: bool, lone: bool
    ) -> None:
        """With `lone`, weights that fit in one file get no index."""
        self._shards = _shards(entries, metadata, limit, checksums)
        self._files = [
            plan.single_file(to_native.flat(shard), metadata) if checksums else plain_file(shard, metadata)
            for shard in self._shards
        ]
        self._is_lone = lone and len(self._shards) == 1
        self.names = [LONE] if self._is_lone else [*self._shard_names(""), INDEX]
        pairs = zip(self._shards, self._files, strict=True)
        self.oversized = [name for shard, file in pairs if limit and file.size > limit for name in shard]

    def write(self, store: Store, meter: Meter) -> None:
        before = store.names()
        if MANIFEST in before:
            raise FormatError(
                "this folder is a tensorkeep checkpoint, and readers would go on finding that. Use another folder."
            )
        meter.expect(
            sum(one.work(store.ordered) if isinstance(one, plan.FilePlan) else one.size for one in self._files)
        )
        if self._is_lone:
            commit.write_file(store, LONE, self._files[0], meter)
        else:
            self._write_shards(store, set(before), meter)
        # A lone file hides an index from transformers, so one of these two goes before the shards do.
        store.remove(INDEX if self._is_lone else LONE)
        store.sync()
        for name in store.names():
            if _SHARD.fullmatch(name) and name not in self.names:
                store.remove(name)

    def _write_shards(self, store: Store, before: set[str], meter: Meter) -> None:
        usual = self._shard_names("")
        names = self._shard_names(f".{os.urandom(8).hex()}") if before & {*usual} else usual
        draft, index = store.draft(INDEX), self._index(names)
        try:
            draft.begin()
            for name, file in zip(names, self._files, strict=True):
                with store.create(name, file.size, like=INDEX) as writer:
                    file.write(writer, meter)
            store.sync()
            index.write(draft.open(index.size), Meter())
            draft.commit()
        finally:
            draft.close(names)
        if names != usual:
            self._take_usual_names(store, names, usual)

    def _take_usual_names(self, store: Store, names: list[str], usual: list[str]) -> None:
        for name, final in zip(names, usual, strict=True):
            store.remove(final)
            if not store.link(final, store, name):  # a mount with no hard links. The model is whole as it is.
                self.names = [*names, INDEX]
                return
        store.sync()
        commit.write_file(store, INDEX, self._index(usual), Meter())

    def _shard_names(self, token: str) -> list[str]:
        count = len(self._shards)
        return [f"model-{number:05d}-of-{count:05d}{token}.safetensors" for number in range(1, count + 1)]

    def _index(self, names: list[str]) -> Sequential:
        homes = {key: name for name, shard in zip(names, self._shards, strict=True) for key in shard}
        total = sum(array.nbytes for shard in self._shards for array in shard.values())
        return Sequential(
            [json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2).encode() + b"\n"]
        )


def _shards(entries: Entries, metadata: dict[str, str], limit: int | None, checksums: bool) -> list[Entries]:
    """Fill files in order. A tensor that none could hold gets one to itself, as the format cannot cut it."""
    fixed = _FIXED_COST[checksums] + len(msgspec.json.encode(metadata))
    shards: list[dict[str, Array]] = [{}]
    text, data = fixed, 0
    for name, array in entries.items():
        label = msgspec.json.encode((name, array.shape))
        cost = _ENTRY_COST[checksums] + len(label)
        if checksums:  # the manifest repeats the name twice, and is escaped as a string
            cost += 2 * len(msgspec.json.encode(label.decode()))
            cost += 2 * header.DIGEST_BYTES * header.chunk_count(array.nbytes, header.CHUNK_BYTES)
        if shards[-1] and limit and (text + cost + data + array.nbytes > limit or text + cost > limits.HEADER_BYTES):
            shards.append({})
            text, data = fixed, 0
        shards[-1][name] = array
        text, data = text + cost, data + array.nbytes
    return [*shards]
