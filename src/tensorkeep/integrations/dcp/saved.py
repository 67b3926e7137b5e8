"""An open checkpoint, for an engine that does its own matching and asks for values and for boxes of tensors."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch

from tensorkeep import arrays, dtypes
from tensorkeep.arrays.base import Region
from tensorkeep.errors import CorruptError, MismatchError, UnsupportedError, quote
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.integrations.torch.permit import Allowing
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Fill, Fills, Remake
from tensorkeep.restoring.report import Report
from tensorkeep.restoring.saved import SavedTree
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder, Options
from tensorkeep.tree.loading import Want
from tensorkeep.tree.permit import Permit
from tensorkeep.tree.selection import Selection


class Allowed(NamedTuple):
    """`allow=` and `trust=`. torch's safe globals count too, as they are at the time of a load."""

    allow: tuple[Any, ...] = ()
    trust: bool = False

    @classmethod
    def checked(cls, allow: Iterable[Any], trust: bool) -> "Allowed":
        entries = (allow,) if isinstance(allow, str) or callable(allow) else tuple(allow)
        Permit(entries, trust=trust)
        return cls(entries, trust)

    def also(self, other: "Allowed") -> "Allowed":
        return Allowed(self.allow + other.allow, self.trust or other.trust)

    def permit(self) -> Permit:
        return Permit(trust=True) if self.trust else Allowing(self.allow)


class Part(NamedTuple):
    """A live tensor, and where in a saved one its values begin."""

    key: str
    node: Tensor
    offsets: tuple[int, ...]
    tensor: torch.Tensor


class Saved:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.selection = Selection(source.manifest)
        self.root = self.selection.root
        self.tree = SavedTree(source, self.selection, self._builder(Permit()))

    def top(self) -> dict[Any, int]:
        """The nodes of the root's values."""
        steps = self.tree.mapping(self.root)
        if steps is None:
            raise MismatchError("this checkpoint is not a dict. Read it with tensorkeep.load or tensorkeep.restore.")
        return {key: step.child for key, step in steps.items()}

    def values(self, nodes: Mapping[str, int], allowed: Allowed) -> dict[str, Any]:
        """Never an `Opaque`, which the engine would hand to a model."""
        builder = self._builder(allowed.permit())
        values = dict(zip(nodes, builder.build(list(nodes.values())), strict=True))
        refused = {key: names for key, node in nodes.items() if (names := builder.opaque_names(node))}
        if refused:
            listed = ", ".join(map(quote, dict.fromkeys(name for names in refused.values() for name in names)))
            raise UnsupportedError(
                f"{quote(next(iter(refused)))} holds objects that were not built. If you trust them, pass "
                f"allow=[{listed}], or give the classes to torch.serialization.add_safe_globals."
            )
        return values

    def plan(self, parts: Iterable[Part]) -> Fills:
        """What `fill` takes. Raises `MismatchError`, and changes nothing."""
        fills, report = Fills(self.source), Report(suggest=False)
        for key, node, offsets, tensor in parts:
            whole = self.tree.view(node)
            saved, live = dtypes.lookup(whole.dtype), dtypes.parse(tensor.dtype)
            if saved != live and not (saved.is_wide_float and live.is_wide_float):
                raise MismatchError(f"{quote(key)} is {saved.label} in the checkpoint, and {live.label} in the target.")
            region, cast = Region(tuple(offsets), tuple(tensor.shape)), None if saved == live else live
            if not _lies_in(region, whole):
                raise MismatchError(f"{quote(key)} has the shape {whole.shape}, and no {region.shape} at {offsets}.")
            if not math.prod(region.shape):
                continue
            part = msgspec.structs.replace(node, view=region.of(whole))
            if dense := targets.dense(tensor):
                fills.add(Fill(key, tensor, *dense, part, cast))
            else:  # a subclass that keeps its values in a way of its own
                plain, adapter = Tensor(node.stored, "torch", part.view), arrays.adapter("torch")
                fills.remake(Remake(key, plain, Want(adapter, cast), partial(adapter.assign, tensor)))
        fills.drop_overflows(fills.overflows(), report)
        fills.drop_conflicts(report)
        if report:
            raise MismatchError(report.notice())
        return fills

    def _builder(self, permit: Permit) -> Builder:
        return Builder(self.source, self.selection.nodes, self.root, Options(permit))


def fill(fills: Fills) -> None:
    try:
        fills.run(None, pinned=False)
    except CorruptError as error:
        raise CorruptError(f"{error} The target may be partly written: do not train on it.") from None


def _lies_in(region: Region, whole: View) -> bool:
    if not len(region.offsets) == len(region.shape) == len(whole.shape):
        return False
    return all(0 <= at <= size - length for at, length, size in zip(*region, whole.shape, strict=True))
