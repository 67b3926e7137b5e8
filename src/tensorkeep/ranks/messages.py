"""What ranks and rank 0 tell each other. What goes to every rank does not grow with ranks times tensors."""

from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from tensorkeep.arrays.scattered import Held, Scattered
from tensorkeep.format.manifest import Cuts, DataFile, Manifest, Piece, Shards, Tensor
from tensorkeep.groups.meeting import Message
from tensorkeep.transfer.writes import Content
from tensorkeep.tree.encode import RankState

NUMBER = np.dtype("<u8")


class Holding(NamedTuple):
    """How a stored tensor is cut, and how many of its cells a rank has. A whole one is one cell of no cuts."""

    cuts: Cuts | None  # None for explicit boxes
    cells: int

    def width(self, axes: int) -> int:
        """How many numbers say which one cell is."""
        return 2 * axes if self.cuts is None else 1 if self.cuts else 0


class Description(Struct):
    """A rank's state without anything that says which rank it is, so that most ranks have the same one."""

    manifest: Manifest
    holdings: list[Holding]  # for each stored tensor
    broadcast: list[int]  # the stored tensors that another rank is about to overwrite
    has_own_values: bool


class Task(Struct, array_like=True):
    """What becomes of one of a description's stored tensors."""

    stored: int
    number: int  # in the checkpoint
    name: str
    role: str
    compare: bool  # whether it has replicas, which must be equal
    shards: Shards | None
    parts: list[tuple[int, int]]  # if it is whole: each rank that writes a part, and where that starts


class Assignment(Struct):
    tasks: dict[str, list[Task]]  # by the key of a description
    writers: list[list[int]]
    has_own_values: bool


class Report(Struct):
    """What a rank has made durable. Its pieces count files from its own first."""

    files: list[DataFile]
    pieces: list[tuple[int, Piece]]  # each with its stored tensor's number


def describe(state: RankState) -> Message:
    manifest, holdings, numbers = state.common.manifest, [], []
    for node in manifest.nodes:
        if type(node) is Tensor:
            node.device = node.device.partition(":")[0]
    for item in state.common.items:
        if not isinstance(item.content, Scattered) or not item.content.nbytes:
            holdings.append(Holding((), 1))
            continue
        held = held_cells(item.content)
        holdings.append(Holding(item.content.cuts, len(held)))
        for cell, (offsets, shape), _, _ in held:
            numbers += [*offsets, *shape] if item.content.cuts is None else [cell]
    has_own = bool(getattr(state.own.manifest.nodes[state.own.manifest.root], "keys", ()))
    description = Description(manifest, holdings, state.broadcast, has_own)
    return Message(msgspec.msgpack.encode(description), np.array(numbers, NUMBER).tobytes())


def held_cells(tensor: Scattered) -> list[Held]:
    """An empty cell of a grid counts, so that its rank's description is like the others'."""
    return [held for held in tensor.held if tensor.cuts is not None or held.array.nbytes]


def cell_contents(content: Content) -> list[Content]:
    return [held.array for held in held_cells(content)] if isinstance(content, Scattered) else [content]


def key_of(description: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(description)
