"""The target's JAX arrays. They cannot be filled, so each is made anew, like the one that it replaces."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorkeep import arrays, dtypes
from tensorkeep.arrays.base import ImmutableAdapter, Mould
from tensorkeep.format.manifest import Scalar, Tensor
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Remake
from tensorkeep.restoring.plan import Cell, Mode, Plan
from tensorkeep.tree.loading import Want

_KINDS = {bool: "biufc", int: "iufc", float: "fc", complex: "c"}  # of the dtypes that each scalar may fill


class Remaker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ties: dict[Hashable, Cell] = {}

    def match(self, cell: Cell, node: int, path: str | None, mode: Mode) -> None:
        plan, target, adapter = self._plan, cell.value, arrays.adapter("jax")
        assert isinstance(adapter, ImmutableAdapter)
        try:
            mould = adapter.mould(target)
        except ValueError as error:
            plan.report.differ(path, f"cannot be restored: {error}")
            return
        plan.report.matched.append(path or "")
        saved, number = plan.saved.tensor(node), self._number(node)
        if refusal := adapter.refusal(mould.dtype):
            plan.report.differ(path, refusal)
        elif saved:
            self._tensor(cell, adapter, mould, node, saved, path, mode)
        elif number is not None and not mould.shape:
            self._scalar(cell, adapter, mould, number, path)
        elif mode is Mode.INNER:
            plan.take(cell, node, path)
        else:
            self._differ(target, node, path)

    def _tensor(
        self,
        cell: Cell,
        adapter: ImmutableAdapter,
        mould: Mould,
        node: int,
        saved: Tensor,
        path: str | None,
        mode: Mode,
    ) -> None:
        plan, target, view = self._plan, cell.value, self._plan.saved.view(saved)
        dtype = dtypes.lookup(view.dtype)
        cast = plan.cast_for(dtype, mould.dtype)
        # Another framework or format may record no weak type, and only a key's words. The target then tells.
        own = saved.prng or (saved.framework == adapter.name and plan.source.format == "tensorkeep")
        if view.shape != mould.shape or (cast or dtype) != mould.dtype or (own and saved.prng != mould.prng):
            castable = view.shape == mould.shape and dtype.is_wide_float and mould.dtype.is_wide_float
            if mode is Mode.INNER and 0 in mould.shape:  # it has not been made yet
                plan.take(cell, node, path)
            else:
                self._differ(target, node, path, f" (dtype={mould.dtype.name!r} would cast it)" if castable else "")
            return
        # One buffer cannot be donated twice, so two places share one only if they did in the target too.
        identity = (id(target) if hasattr(target, "is_deleted") else id(cell), plan.saved.identity(node))
        first = self._ties.setdefault(identity, cell)
        if first is not cell:
            plan.steps.append(lambda: setattr(cell, "value", first.value))
            return
        weak = (saved.weak_type if own else mould.weak_type) and not cast
        bare = Tensor(saved.stored, adapter.name, saved.view, weak_type=weak)
        want = Want(adapter, cast, mould.device)
        plan.fills.remake(Remake(path or "", bare, want, lambda array: setattr(cell, "value", mould.finish(array))))

    def _number(self, node: int) -> Any:
        """The value of a node that is a Python or a NumPy number."""
        saved = self._plan.saved
        if type(self._plan.nodes[node]) not in (bool, int, Scalar) and saved.kind(node) != "numpy.scalar":
            return None
        value = saved.peek(node)
        return value if type(value) in _KINDS or isinstance(value, np.generic) else None

    def _scalar(self, cell: Cell, adapter: ImmutableAdapter, mould: Mould, number: Any, path: str | None) -> None:
        values = _convert(number, dtypes.to_numpy(mould.dtype))
        if values is None:
            shown = repr(number) if type(number) is not int or number.bit_length() <= 128 else "a huge integer"
            self._plan.report.differ(path, f"is {shown} in the checkpoint, which does not fit {mould.dtype.label}")
            return
        node = Tensor(0, adapter.name, weak_type=mould.weak_type)
        parts = dict.fromkeys(adapter.boxes(node, (), mould.device), values)
        array = adapter.assemble(parts, node, mould.dtype, (), mould.device)
        self._plan.steps.append(lambda: setattr(cell, "value", mould.finish(array)))

    def _differ(self, target: Any, node: int, path: str | None, hint: str = "") -> None:
        saved, live = self._plan.saved.describe(node), targets.describe(target)
        self._plan.report.differ(path, f"is {saved} in the checkpoint, and {live} in the target{hint}")


def _convert(number: Any, dtype: Any) -> Any:
    """A number as a 0-d array, or None. A Python float may be rounded, as JAX rounds it, but no more."""
    if isinstance(number, np.generic):
        return np.asarray(number) if number.dtype == dtype else None
    kind = "f" if "float" in dtype.name else "i" if "int" in dtype.name else dtype.kind
    if kind not in _KINDS[type(number)]:
        return None
    try:
        with np.errstate(all="ignore"):
            values = np.array(number).astype(dtype)
            kept = values.item()
    except (OverflowError, TypeError, ValueError):
        return None
    if isinstance(number, int) or dtype.itemsize == 1:  # the narrowest floats saturate, and show no overflow
        return values if kept == number else None
    return values if np.isfinite(kept) == np.isfinite(number) and np.isnan(kept) == np.isnan(number) else None
