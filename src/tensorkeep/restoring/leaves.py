"""Plans the parts of a target that are not walked into: each is filled in place, or replaced as a whole."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from tensorkeep import dtypes
from tensorkeep.arrays import jax_trees
from tensorkeep.arrays.base import Adapter, Array
from tensorkeep.arrays.scattered import Boxes, Scattered
from tensorkeep.format import paths
from tensorkeep.format.manifest import CONTAINERS, Tensor
from tensorkeep.restoring import targets
from tensorkeep.restoring.fills import Fill
from tensorkeep.restoring.plan import Cell, Mode, Plan
from tensorkeep.restoring.remakes import Remaker
from tensorkeep.tree.loading import Want


class Location(NamedTuple):
    """Where one of the target's tensors is, and the node of the same keys if there is one."""

    path: str
    node: int | None


class Leaves:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.saved = plan.saved
        self.report = plan.report
        self.locations: dict[Hashable, list[Location]] = {}  # by `targets.locator`
        self._remaker = Remaker(plan)

    def excuse_ties(self) -> None:
        """A tensor is not missing if it is filled under another path: stock files keep one name for a tie."""
        groups = (group for group in self.locations.values() if any(one.node is not None for one in group))
        tied = {one.path for group in groups for one in group}
        self.report.missing = [path for path in self.report.missing if path not in tied]

    def note(self, target: Any, node: int | None, path: str | None) -> None:
        if node is not None:
            self.report.matched.append(path or "")
        if targets.is_array(target):
            self.locations.setdefault(targets.locator(target), []).append(Location(path or "", node))

    def note_variable(self, target: Any, node: int | None, path: str | None) -> None:
        """An NNX variable is tied by identity, and `nnx.state` keeps one of its paths."""
        if jax_trees.is_variable(target):
            self.locations.setdefault(id(target), []).append(Location(paths.join(path, "value"), node))

    def differ(self, target: Any, node: int, path: str | None, hint: str = "") -> None:
        self.saved.check_present(node)
        saved, live = self.saved.describe(node), targets.describe(target)
        self.report.differ(path, f"is {saved} in the checkpoint, and {live} in the target{hint}")

    def replace(self, cell: Cell, node: int, path: str | None, mode: Mode, *, in_pytree: bool) -> None:
        target = cell.value
        if mode is Mode.PLAIN and targets.would_be_left_behind(target, is_root=path is None):
            self.report.differ(
                path,
                f"is {targets.describe(target)}, which cannot be filled in place. Put its parts in a dict, "
                "or give it state_dict() and load_state_dict()",
            )
            return
        self.report.matched.append(path or "")
        self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN or in_pytree)
        if mode is Mode.PLAIN:
            self.plan.steps.append(lambda: setattr(cell, "value", targets.refill(target, cell.value)))

    def match(self, cell: Cell, node: int, path: str | None, mode: Mode, *, in_pytree: bool) -> None:
        target = cell.value
        found, saved = targets.dense(target), self.saved.tensor(node)
        is_field = in_pytree and mode is Mode.PLAIN
        if jax_trees.is_array(target):
            self._remaker.match(cell, node, path, mode)
        elif is_field and self.plan.nodes[node] is None and jax_trees.is_code(target):
            self.report.matched.append(path or "")
        elif is_field and (target is None or jax_trees.is_code(target)) and self._has_tensors(node):
            self.differ(target, node, path)  # such as a bias in a layer that was made without one
        elif found and saved:
            self.note(target, node, path)
            self._tensor(cell, *found, node, saved, path, mode)
        elif not found and (shared := targets.shared(target)):
            self.note(target, node, path)
            self._shared(cell, shared, node, path, mode)
        elif mode is Mode.INNER or not (targets.is_array(target) or targets.generator_kind(target)):
            self.replace(cell, node, path, mode, in_pytree=in_pytree)
        elif not saved and self.saved.kind(node) in (None, *CONTAINERS):
            self.differ(target, node, path)
        else:
            self.note(target, node, path)
            self.plan.take(cell, node, path, fault=partial(targets.fault, target))
            if mode is Mode.PLAIN or targets.is_sparse(target):  # a module's own load cannot resize a sparse one
                self.plan.steps.append(lambda: setattr(cell, "value", targets.assign(target, cell.value)))

    def _has_tensors(self, node: int) -> bool:
        return any(type(self.plan.nodes[visit.node]) is Tensor for visit in paths.walk(self.plan.nodes, node))

    def _shared(self, cell: Cell, shared: Scattered | str, node: int, path: str | None, mode: Mode) -> None:
        saved = self.saved.tensor(node)
        if isinstance(shared, str):
            self.report.differ(path, f"cannot be restored: {shared}")
        elif saved is None or not self._fits(saved, shared):
            self.differ(cell.value, node, path, self._cast_hint(saved, shared) if saved else "")
        else:
            cast = self.plan.cast_for(dtypes.lookup(self.saved.view(saved).dtype), shared.dtype)
            if mode is Mode.INNER and type(cell.value) is not Boxes and shared.node.device != "meta":
                cell.value, shared = targets.fresh_like(cell.value, shared.shape, shared.dtype)
            self.plan.fills.add_boxes(path or "", cell.value, shared, saved, cast)

    def _fits(self, saved: Tensor, array: Array) -> bool:
        view = self.saved.view(saved)
        dtype = dtypes.lookup(view.dtype)
        return view.shape == array.shape and (self.plan.cast_for(dtype, array.dtype) or dtype) == array.dtype

    def _cast_hint(self, saved: Tensor, array: Array) -> str:
        view = self.saved.view(saved)
        castable = view.shape == array.shape and dtypes.lookup(view.dtype).is_wide_float and array.dtype.is_wide_float
        return f" (dtype={array.dtype.name!r} would cast it)" if castable else ""

    def _tensor(
        self, cell: Cell, adapter: Adapter, array: Array, node: int, saved: Tensor, path: str | None, mode: Mode
    ) -> None:
        cast = self.plan.cast_for(dtypes.lookup(self.saved.view(saved).dtype), array.dtype)
        fits, device = self._fits(saved, array), array.node.device
        if not fits and not (mode is Mode.INNER and not array.nbytes):  # an empty one has not been made yet
            self.differ(cell.value, node, path, self._cast_hint(saved, array))
        elif fits and adapter.is_writable(cell.value) and (mode is not Mode.INNER or device == "meta"):
            self.plan.fills.add(Fill(path or "", cell.value, adapter, array, saved, cast))
        else:
            # Another object's `load_state_dict` must not be handed its own tensors: it may clear them first.
            want = Want(adapter, cast, None if device in ("cpu", "meta") else device)
            self.plan.take(cell, node, path, bound=mode is not Mode.PLAIN, want=want)
