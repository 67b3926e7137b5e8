"""What DCP's write items stand for: boxes of tensors, which a plan describes, and values, which only a planner has."""

import io
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec
import torch
import xxhash
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItem

from tensorkeep import dtypes
from tensorkeep.arrays.lazy import Lazy, MadeArray
from tensorkeep.arrays.scattered import Boxes
from tensorkeep.errors import UnsupportedError, quote
from tensorkeep.format.manifest import Tensor
from tensorkeep.integrations.torch import stock
from tensorkeep.per_rank import PerRank
from tensorkeep.transfer.writes import Content
from tensorkeep.tree.encode import RankState, encode, encode_rank

Resolve = Callable[[WriteItem], Any]


def tensors(items: Iterable[WriteItem], resolve: Resolve) -> RankState:
    """A flat dict of them. It depends on the items alone, so a rank and the coordinator describe it alike."""
    state: dict[str, Any] = {}
    for item in items:
        key, data = item.index.fqn, item.tensor_data
        if data is None:
            continue
        part = _lazy(item, resolve)
        if not math.prod(data.size):
            state[key] = Lazy(
                data.size, part.dtype, partial(torch.empty, data.size, dtype=data.properties.dtype), "torch"
            )
        elif part.nbytes:
            boxes = state.setdefault(key, Boxes(tuple(data.size), dtypes.parse(part.dtype), [])).boxes
            boxes.append((tuple(data.chunk.offsets), part))
    return encode_rank(state)


def made(content: Content, key: str) -> Content:
    """The planner's tensor itself, which many threads can copy from."""
    return content._lazy._made(quote(key))[1] if isinstance(content, MadeArray) else content


def value(item: WriteItem, planner: Any) -> tuple[Any, bool]:
    """The value of an item that is no tensor, and whether that is just the bytes which the planner made."""
    methods = ("resolve_data", "transform_object")
    if all(getattr(type(planner), name, None) is getattr(dcp.DefaultSavePlanner, name) for name in methods):
        found = planner.lookup_object(item.index)
    else:
        data = planner.resolve_data(item).getvalue()
        if not data.startswith(b"PK\3\4") or b"/data.pkl" not in data[:256]:
            return data, True
        found = stock.load(io.BytesIO(data), weights_only=False)  # which this process has just pickled
    if type(found) is PerRank:
        raise UnsupportedError(
            f"{quote(item.index.fqn)} is a PerRank, and DCP keeps one value for each key. "
            "Put the rank into the key, or use tensorkeep.save with group=."
        )
    return found, False


def digest(item: WriteItem, planner: Any) -> bytes:
    """Equal on ranks that have equal values."""
    if item.tensor_data:
        part = _lazy(item, planner.resolve_data)
        return part._made(quote(item.index.fqn))[1].digest() if part.nbytes else b""
    manifest, stored = encode({item.index.fqn: value(item, planner)[0]}, as_objects=True)
    for node in manifest.nodes:
        if type(node) is Tensor:
            node.device = "cpu"
    return xxhash.xxh3_128_digest(b"".join([msgspec.msgpack.encode(manifest), *(s.content.digest() for s in stored)]))


def _lazy(item: WriteItem, resolve: Resolve) -> Lazy:
    data = item.tensor_data
    assert data
    if data.properties.layout != torch.strided or str(data.properties.dtype).startswith("torch.q"):
        raise UnsupportedError(f"{quote(item.index.fqn)} is sparse or quantized. Use tensorkeep.save for it.")
    return Lazy(data.chunk.sizes, data.properties.dtype, partial(resolve, item), "torch")
