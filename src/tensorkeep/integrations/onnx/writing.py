"""Replaces an ONNX file and its external data so that, whatever fails, the old or the new model is there.

The data goes under a fresh name, and is durable before the one rename that commits the model. A data file is
deleted only once its writer is gone and no model in the folder names it.
"""

import errno
import os
import re
from collections.abc import Hashable
from contextlib import closing, suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import EncodeError

from tensorkeep import memory
from tensorkeep.arrays.base import host_bytes
from tensorkeep.errors import LimitError
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.integrations.onnx.graph import own_values
from tensorkeep.integrations.onnx.matching import Filling
from tensorkeep.integrations.onnx.weights import check_crcs, listed
from tensorkeep.stores.base import Writer
from tensorkeep.stores.local import LocalStore
from tensorkeep.transfer import writes
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.writes import Run

# Shape inference needs the values of shapes, axes and scales, and does not look for them in external data.
_INLINE_BYTES, _INLINE_INDEX_BYTES = 256, 4096
# A runtime can map a tensor that starts on a boundary of this size, on every system.
_MAPPED_FROM, _MAPPED_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64
_PLAIN_NAME = re.compile(r"[\w -]+(\.[\w -]+)*")  # runtimes refuse a location with ".." anywhere in it
_LONGEST_STEM = 200
_LARGEST_PROTOBUF = (1 << 31) - 1


class Destination:
    """Checked when it is made, so that a slip does not cost a whole trace."""

    def __init__(self, path: Any, sources: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(f"f must be a path, since the weights go into a file beside it, not {type(path).__name__}")
        self.name = os.fsdecode(path)
        folder, self._file = os.path.split(self.name)
        if not os.path.isdir(folder or os.curdir):
            raise FileNotFoundError(errno.ENOENT, "No such folder", folder)
        if not self._file or (os.path.exists(path) and not os.path.isfile(path)):
            raise ValueError(f"f must name a regular file, and {self.name!r} does not")
        for source in listed(sources):
            if isinstance(source, str | bytes | os.PathLike) and _real(source) == _real(path):
                raise ValueError(f"{self.name!r} holds the weights, and the export would replace it. Choose another f.")
        self._store = LocalStore(os.path.realpath(folder))
        encoded = os.fsencode(self._file)
        plain = _PLAIN_NAME.fullmatch(self._file) and len(encoded) <= _LONGEST_STEM
        self._stem = self._file if plain else xxhash.xxh3_64_hexdigest(encoded)

    def write(self, model: ir.Model, fillings: list[Filling], meter: Meter) -> None:
        store, draft, data = self._store, self._store.draft(self._file), None
        stock = {name for name in (f"{self._file}.data", f"{self._file}_data") if os.path.exists(store.path(name))}
        stock = self._named_in(self._file, stock)
        try:
            draft.begin()  # first: while the draft is held, this export's data is not litter
            self._sweep(draft.token, set())
            data = f"{self._stem}.{draft.token}.data"
            check_crcs((filling.offer for filling in fillings if filling.offer), meter)
            runs = _lay_out(model, fillings, data)
            graph = host_bytes(_serialize(model))
            size = sum(run.size for run in runs)
            meter.expect(size + graph.nbytes)
            if runs:
                with store.create(data, size, like=self._file) as writer:
                    _stream(writer, runs, meter)
                store.sync()
            _stream(draft.open(graph.nbytes), [Run("", graph, 0, graph.nbytes)], meter)
            draft.commit()
        finally:
            if draft.close() and data:
                with suppress(OSError):
                    store.remove(data)
        self._sweep(None, stock)

    def _sweep(self, own_token: str | None, replaced: set[str]) -> None:
        """What cannot be deleted now, the next export will. A writer that is dead by now cannot commit later."""
        store, ours = self._store, re.compile(rf"{re.escape(self._stem)}\.([0-9a-f]{{16}})\.data")
        with suppress(OSError):
            names = store.names()
            data = {name: found[1] for name in names if (found := ours.fullmatch(name))}
            tokens = {*data.values(), *(store.draft_token(self._file, name) for name in names)} - {own_token}
            dead = {token for token in tokens if token and store.reap(self._file, token)}
            litter = replaced | {name for name, token in data.items() if token in dead}
            # A model that was renamed or copied, to keep it, still needs its data.
            for name in {self._file, *(name for name in names if ".onnx" in name.lower())} - data.keys():
                if not name.endswith("data") or name == self._file:
                    litter -= self._named_in(name, litter)
            if litter:
                store.sync()  # the model that we read may be another writer's, and not yet durable
            for name in litter:
                store.remove(name)

    def _named_in(self, model: str, names: set[str]) -> set[str]:
        """A location is plain text in a protobuf, so a search finds it without parsing up to 2 GiB."""
        found: set[str] = set()
        if names and os.path.isfile(self._store.path(model)):
            buffer = np.empty(CHUNK_BYTES + memory.BLOCK, np.uint8)
            with closing(self._store.open(model)) as reader:
                for offset in range(0, min(reader.size or 0, _LARGEST_PROTOBUF), CHUNK_BYTES):
                    text = buffer[: reader.read(offset, buffer)].tobytes()
                    found |= {name for name in names if os.fsencode(name) in text}
        return found


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _lay_out(model: ir.Model, fillings: list[Filling], location: str) -> list[Run]:
    """Point the model's initializers at the data file, and return what goes into that."""
    filled = {filling.value for filling in fillings}
    constants = [value for graph in model.graphs() for value in graph.initializers.values() if value not in filled]
    fillings = fillings + [Filling(value, own, value) for value in constants if (own := own_values(value))]
    runs, end = [], 0
    offsets: dict[Hashable, int] = {}
    for value, content, identity, _ in fillings:
        name, size, dtype, shape = str(value.name), content.nbytes, value.dtype, value.shape
        if value not in filled and value.const_value is not None:
            dtype, shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        assert dtype is not None and shape is not None
        if size <= (_INLINE_INDEX_BYTES if dtype == ir.DataType.INT64 else _INLINE_BYTES):
            value.const_value = _inline(name, dtype, shape, content)
        else:
            if identity not in offsets:
                gap = -end % (_MAPPED_ALIGNMENT if size >= _MAPPED_FROM else _ALIGNMENT)
                runs += [Run("", host_bytes(bytes(gap)), 0, gap), Run(name, content, 0, size)]
                offsets[identity], end = end + gap, end + gap + size
            value.const_value = ir.ExternalTensor(
                location, offsets[identity], size, dtype, shape=shape.copy(), name=name
            )
        if not value.is_initializer():
            model.graph.register_initializer(value)
    return runs


def _inline(name: str, dtype: ir.DataType, shape: ir.Shape, content: writes.Content) -> ir.TensorProtocol:
    data = np.empty(content.nbytes, np.uint8)
    if content.nbytes:
        content.fill(0, data)
    return ir.serde.TensorProtoTensor(
        onnx.TensorProto(name=name, data_type=int(dtype), dims=shape.numpy(), raw_data=data.tobytes())
    )


def _serialize(model: ir.Model) -> bytes:
    with suppress(EncodeError):
        serialized: bytes = ir.to_proto(model).SerializeToString()
        if len(serialized) <= _LARGEST_PROTOBUF:
            return serialized
    raise LimitError("even without its weights, the graph is past ONNX's 2 GiB. Make its large constants buffers.")


def _stream(writer: Writer, runs: list[Run], meter: Meter) -> None:
    writes.write_file(writer, 0, runs, lambda digests: bytearray(), meter)
