"""Allocates the tensors and blobs of a load, and reads them all in one transfer.

Tensors that shared memory get one block again, of only the bytes that the chosen ones reach.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorkeep import arrays, dtypes, memory, strides
from tensorkeep.arrays.base import Adapter, Block, ImmutableAdapter, Region
from tensorkeep.dtypes import DType
from tensorkeep.errors import LimitError, MismatchError, UnsupportedError, quote, tensor_at
from tensorkeep.format.manifest import Blob, Tensor, View, malformed
from tensorkeep.memory import Bytes
from tensorkeep.stores.base import Reader
from tensorkeep.transfer import gather, reads
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Extent, Source
from tensorkeep.tree import blobs
from tensorkeep.tree.reading import Reading
from tensorkeep.tree.uploads import Upload

# A view that its framework cannot express is copied. These keep a small file from claiming vast copies.
_SPARE_FOR_COPIES = 64 << 20
_COPIES_OF_EACH_BYTE = 8
_LARGEST_SMALL = 1 << 20


class Want(NamedTuple):
    """How a tensor is to arrive."""

    adapter: Adapter
    cast: DType | None = None
    device: Any = None  # None is the host


class _User(NamedTuple):
    key: int
    node: Tensor
    want: Want


class Loading(Reading):
    def __init__(self, source: Source, *, verify: bool | None = None, mmap: bool = False, pinned: bool = False) -> None:
        """With `verify=None`, what is read is checked and what is mapped is not."""
        super().__init__(source, verify=verify, pinned=pinned)
        self._mmap = mmap
        self._groups: dict[tuple[int, DType | None, Any], list[_User]] = {}
        self._values: dict[int, Any] = {}
        self._spare = _SPARE_FOR_COPIES
        self._mappings: dict[Reader, Bytes | None] = {}
        self._mutable: set[int] = set()  # the stored tensors that some value could write to, if they were mapped

    def tensor(self, key: int, node: Tensor, want: Want) -> None:
        if self._mmap and not isinstance(want.adapter, ImmutableAdapter):
            self._mutable.add(node.stored)
        self._groups.setdefault((node.stored, want.cast, want.device), []).append(_User(key, node, want))

    def lone_tensor(self, key: int, node: Tensor, want: Want) -> None:
        """One that shares its bytes with no other. Most are plain as well, and a state may have 100,000 of them."""
        adapter, stored = want.adapter, self._source.manifest.tensors[node.stored]
        is_plain = not (want.cast or want.device is not None or node.view or node.big_endian or stored.strides)
        if self._mmap or not is_plain or stored.nbytes > _LARGEST_SMALL or not adapter.is_mutable:
            self.tensor(key, node, want)
            return
        extents, dtype = self._source.extents(node.stored), dtypes.lookup(stored.dtype)
        if len(extents) > 1 or type(extents[0]) is not Extent or not 0 < stored.nbytes <= extents[0].chunk_size:
            self.tensor(key, node, want)
            return
        check_dtype(extents, adapter, dtype)
        data, tensor = adapter.empty(dtype, stored.shape)
        self._reads.append(reads.Read(extents[0], 0, len(data), data))
        self._values[key] = _dressed(adapter, tensor, node)

    def blob(self, key: int, node: Blob) -> None:
        stored = self._source.manifest.tensors[node.stored]
        extents = self._source.extents(node.stored)
        with self._allocating(extents):
            data = np.empty(stored.nbytes, np.uint8)
        self._reads += gather.gather_range(extents, 0, data)
        self._finishers.append(lambda: self._values.update({key: blobs.value_of(node.kind, stored.dtype, data)}))

    def copy(self, key: int, node: Tensor, view: View, want: Want) -> None:
        """A view's elements, in C order and in memory of their own."""
        if isinstance(want.adapter, ImmutableAdapter):
            self._assemble([key], node, view, want)
            return
        extents = self._source.extents(node.stored)
        dtype = want.cast or dtypes.lookup(view.dtype)
        block = self._allocate(extents, want, dtype, view.shape, None)
        whole = View(dtype.name, view.shape, strides.c_strides(view.shape, dtype.itemsize))
        if want.device is not None:
            self.onto(Upload(node.stored, view, want.cast, want.adapter, block.owner))
        elif len(block.data):
            self.into(node.stored, view, _elements(block.data, whole), want.cast)
        self._finishers.append(partial(self._hand_out, block, [(_User(key, node, want), whole)], own=True))

    def run(self, meter: Meter | None = None) -> dict[int, Any]:
        """Returns the values by their keys."""
        while self._groups:
            (stored, _, _), users = self._groups.popitem()
            self._plan(stored, users)
        self.read(meter)
        return self._values

    def _plan(self, number: int, users: list[_User]) -> None:
        stored = self._source.manifest.tensors[number]
        if immutable := [user for user in users if isinstance(user.want.adapter, ImmutableAdapter)]:
            self._plan_immutable(number, immutable)
            if not (users := [user for user in users if not isinstance(user.want.adapter, ImmutableAdapter)]):
                return
        want, whole = users[0].want, stored.whole()
        if all(user.node.view is None and user.want == want for user in users) and self._mapping(number, want) is None:
            self._plan_whole(number, users)
            return
        if stored.strides is not None:  # tied, but across frameworks
            for adapter in {user.want.adapter for user in users}:
                self._plan_whole(number, [user for user in users if user.want.adapter is adapter])
            return
        self._spare += _COPIES_OF_EACH_BYTE * stored.nbytes
        sharers = []
        for user in users:
            view = user.node.view or whole
            if user.want.adapter.can_view(View(view.dtype, view.shape, view.strides)) and _survives_cast(
                view, whole, want
            ):
                sharers.append((user, view))
            else:
                self._copy_instead(user, view)
        if len(sharers) == 1 and not self._mmap and _has_gaps(sharers[0][1]):
            self._copy_instead(*sharers[0])  # alone, it needs only its own elements
        elif sharers:
            self._plan_shared(number, sharers)

    def _plan_immutable(self, number: int, users: list[_User]) -> None:
        """Ties become one array, and any other view an array of its own."""
        stored = self._source.manifest.tensors[number]
        self._spare += _COPIES_OF_EACH_BYTE * stored.nbytes
        ties: dict[tuple[View, bool, str], list[_User]] = {}
        for user in users:
            ties.setdefault((user.node.view or stored.whole(), user.node.weak_type, user.node.prng), []).append(user)
        for (view, _, _), tied in ties.items():
            self._spend(tied[0], view)
            mappable = view == stored.whole() and number not in self._mutable
            mapping = self._mapping(number, tied[0].want) if mappable else None
            self._assemble([user.key for user in tied], tied[0].node, view, tied[0].want, mapping)

    def _assemble(self, keys: list[int], node: Tensor, view: View, want: Want, mapping: Bytes | None = None) -> None:
        """Read the boxes that a device or a sharding wants here, each once, and make one array of them."""
        adapter, extents = want.adapter, self._source.extents(node.stored)
        assert isinstance(adapter, ImmutableAdapter)
        dtype = want.cast or dtypes.lookup(view.dtype)
        check_dtype(extents, adapter, dtype)
        if want.cast:
            node = msgspec.structs.replace(node, weak_type=False)
        try:
            boxes = adapter.boxes(node, view.shape, want.device)
        except ValueError as error:
            raise MismatchError(
                f"{tensor_at(extents[0].path)} has the shape {view.shape}, which device= cannot cut ({error}). "
                "To give each array its own sharding, restore into a target that has them."
            ) from None
        parts: dict[Region, Any] = {}
        for box in boxes:
            if mapping is not None:
                parts[box] = np.ndarray(box.shape, dtypes.to_numpy(dtype), mapping, extents[0].offset)
                self._reads += reads.cut(extents[0], 0, extents[0].size) if self._verify else ()
                continue
            data, parts[box] = self._allocate(extents, want, dtype, box.shape, None)
            if not want.cast and strides.is_c_order(box.shape, view.strides, dtype.itemsize):
                self._reads += gather.gather_range(extents, box.of(view).offset, data) if len(data) else ()
            elif len(data):
                self.into(node.stored, box.of(view), data.view(f"V{dtype.itemsize}").reshape(box.shape), want.cast)

        def finish() -> None:
            self._values.update(dict.fromkeys(keys, adapter.assemble(parts, node, dtype, view.shape, want.device)))

        self._finishers.append(finish)

    def _copy_instead(self, user: _User, view: View) -> None:
        self._spend(user, view)
        self.copy(user.key, user.node, view, user.want)

    def _spend(self, user: _User, view: View) -> None:
        self._spare -= math.prod(view.shape) * view.itemsize
        if self._spare < 0:
            raise LimitError(
                f"the views of {tensor_at(self._source.extents(user.node.stored)[0].path)} would have to be "
                "copied, into many times its size. Load it in its own framework and dtype."
            )

    def _plan_whole(self, number: int, ties: list[_User]) -> None:
        """The usual case: an ordinary tensor that owns its memory."""
        stored, want = self._source.manifest.tensors[number], ties[0].want
        extents, saved = self._source.extents(number), dtypes.lookup(stored.dtype)
        view = _cast_view(View(stored.dtype, stored.shape, stored.strides or stored.whole().strides), want.cast)
        block = self._allocate(extents, want, want.cast or saved, stored.shape, stored.strides and view.strides)
        if want.device is not None:
            self.onto(Upload(number, stored.whole(), want.cast, want.adapter, block.owner))
        elif len(block.data) and (want.cast or stored.strides):
            self.into(number, stored.whole(), _elements(block.data, view), want.cast)
        else:
            self._reads += gather.gather_range(extents, 0, block.data)
        self._finishers.append(partial(self._hand_out, block, [(tie, view) for tie in ties], own=True))

    def _plan_shared(self, number: int, sharers: list[tuple[_User, View]]) -> None:
        extents, want = self._source.extents(number), sharers[0][0].want
        for user, view in sharers:
            check_dtype(extents, user.want.adapter, want.cast or dtypes.lookup(view.dtype))
        ranges = [view.bounds() for _, view in sharers]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        # Start where the widest elements come out aligned, as torch needs them.
        widest = max((view for _, view in sharers), key=lambda view: view.itemsize)
        lead = (low - widest.offset) % math.gcd(widest.itemsize, 16)
        moved = [
            (user, _cast_view(View(view.dtype, view.shape, view.strides, view.offset - low + lead), want.cast))
            for user, view in sharers
        ]
        mapping = self._mapping(number, want)
        aligned = (extents[0].offset + widest.offset) % math.gcd(widest.itemsize, 16) == 0
        if mapping is not None and aligned and not any(user.node.big_endian for user, _ in sharers):
            block = Block(mapping[extents[0].offset + low - lead : extents[0].offset + high])
            self._reads += reads.cut(extents[0], low, high) if self._verify else ()
        else:
            # NumPy's arrays must not lie in memory that torch could resize under them.
            host = min((user.want for user, _ in sharers), key=lambda want: want.adapter.name != "numpy")
            count = (high - low) // widest.itemsize if want.cast else 0
            size = count * want.cast.itemsize if want.cast else lead + high - low
            block = self._allocate(extents, host, dtypes.BYTE, (size,), None)
            flat = View(widest.dtype, (count,), (widest.itemsize,), low)
            if want.device is not None:
                flat = flat if want.cast else View("uint8", (high - low,), (1,), low)
                there = _cast_view(View(flat.dtype, flat.shape, flat.strides, lead), want.cast)
                self.onto(Upload(number, flat, want.cast, want.adapter, want.adapter.view(block, there)))
            elif want.cast and len(block.data):
                self.into(number, flat, block.data.view(f"V{want.cast.itemsize}"), want.cast)
            else:
                block.data[:lead] = 0
                self._reads += gather.gather_range(extents, low, block.data[lead:])
        for (user, view), (_, saved) in zip(moved, sharers, strict=True):
            if not user.want.adapter.can_view(view):
                self._copy_instead(user, saved)
        viewable = [(user, view) for user, view in moved if user.want.adapter.can_view(view)]
        self._finishers.append(partial(self._hand_out, block, viewable, own=False))

    def _hand_out(self, block: Block, users: Sequence[tuple[_User, View]], *, own: bool) -> None:
        for user, view in users:
            adapter = user.want.adapter
            try:
                tensor = block.owner if own else adapter.view(block, view)
            except (RuntimeError, ValueError, TypeError):
                raise _unmakeable(adapter) from None
            self._values[user.key], own = _dressed(adapter, tensor, user.node), False

    def _allocate(
        self, extents: list[Extent], want: Want, dtype: DType, shape: strides.Shape, steps: strides.Shape | None
    ) -> Block:
        check_dtype(extents, want.adapter, dtype)
        with self._allocating(extents):
            block = want.adapter.empty(dtype, shape, steps, want.device)
        memory.prefer_huge_pages(block.data)
        return block

    def _mapping(self, number: int, want: Want) -> Bytes | None:
        """The mapped file, if a stored tensor can be used where it lies."""
        if not self._mmap or want.cast or want.device is not None:
            return None
        stored, extents = self._source.manifest.tensors[number], self._source.extents(number)
        aligned = extents[0].offset % math.gcd(dtypes.lookup(stored.dtype).itemsize, 16) == 0
        if stored.strides is not None or len(extents) > 1 or not stored.nbytes or not aligned:
            return None
        if extents[0].bounds is not None:  # compressed
            return None
        reader = extents[0].reader
        if reader not in self._mappings:
            self._mappings[reader] = reader.map()
        return self._mappings[reader]


def check_dtype(extents: list[Extent], adapter: Adapter, dtype: DType) -> None:
    if not adapter.supports(dtype):
        others = " or ".join(f'framework="{name}"' for name in arrays.FRAMEWORKS if name != adapter.name)
        raise UnsupportedError(
            f"{tensor_at(extents[0].path)} has the dtype {quote(dtype.label)}, which the installed "
            f"{adapter.name} lacks. Load it with {others}, or leave it out with only=."
        )
    if refusal := adapter.refusal(dtype):
        raise UnsupportedError(f'{tensor_at(extents[0].path)} {refusal}, or load it with framework="numpy".')


def _dressed(adapter: Adapter, tensor: Any, node: Tensor) -> Any:
    try:
        return adapter.dress(tensor, node)
    except (RuntimeError, ValueError, TypeError):
        raise _unmakeable(adapter) from None


def _unmakeable(adapter: Adapter) -> Exception:
    return malformed(f"a tensor that {adapter.name} cannot make")


def _has_gaps(view: View) -> bool:
    low, high = view.bounds()
    return high - low > math.prod(view.shape) * view.itemsize


def _elements(data: Bytes, view: View) -> NDArray[Any]:
    return strides.elements(data, view.offset, view.shape, view.strides, view.itemsize)


def _survives_cast(view: View, whole: View, want: Want) -> bool:
    """Whether casting the stored tensor casts the view's elements, so that it can stay a view."""
    steps = (view.offset, *map(abs, view.strides))
    return not want.cast or (view.dtype == whole.dtype and strides.in_whole_elements(steps, view.itemsize))


def _cast_view(view: View, cast: DType | None) -> View:
    if cast is None:
        return view
    offset, *steps = (step // view.itemsize * cast.itemsize for step in (view.offset, *view.strides))
    return View(cast.name, view.shape, tuple(steps), offset)
