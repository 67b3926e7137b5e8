"""Saves Megatron's sharded tensors and objects as one distributed save."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, is_main_replica
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

from tensorkeep import api, arguments, dtypes
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.arrays.scattered import Boxes
from tensorkeep.errors import MismatchError, UnsupportedError, naming, quote
from tensorkeep.groups import group_of
from tensorkeep.groups.meeting import Meeting
from tensorkeep.integrations.dcp.folder import put
from tensorkeep.integrations.megatron import common, layout
from tensorkeep.integrations.megatron.layout import COMMON, COMMON_HASH, COMMON_OBJECT
from tensorkeep.integrations.torch import stock
from tensorkeep.native import commit, plan
from tensorkeep.saving import Save
from tensorkeep.stores.base import IO, Store
from tensorkeep.transfer.progress import Meter
from tensorkeep.tree.stateful import is_stateful


class SaveStrategy(TorchDistSaveShardedStrategy):  # type: ignore[misc]
    """Takes the place of the `torch_dist` strategy. The options are those of `tensorkeep.save`.

    It is a subclass of that one because, from 0.17 on, Megatron silently ignores any other.
    """

    can_handle_sharded_objects = True

    def __init__(
        self,
        *,
        metadata: Mapping[str, str] | None = None,
        max_file_size: int | str | None = None,
        compress: bool = False,
        durable: bool = True,
        io: IO = "auto",
    ) -> None:
        super().__init__(layout.BACKEND, layout.VERSION)
        limit, noted = arguments.file_size(max_file_size), arguments.metadata(metadata)
        self._job = partial(_Save, metadata=noted, max_file_size=limit, compress=compress, durable=durable, io=io)

    def save(self, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> None:
        self._run(_Save.run_with, sharded_state_dict, checkpoint_dir)

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """Copies the state and starts to write. Finalizing the request waits for the commit, and raises any error."""
        request = _request_class()
        return request(None, (), [self._run(_Save.start_with, sharded_state_dict, checkpoint_dir).result])

    def _run(self, how: Callable[..., Any], sharded: Any, folder: Any) -> Any:
        with Meeting(group_of(dist.group.WORLD)) as meeting, ExitStack() as opened:
            job = self._job(folder)
            with naming(job.name):
                state = _state(sharded)
                if meeting.rank == 0 and (data := job.take_common(state, folder)):
                    state[COMMON] = opened.enter_context(api.open(io.BytesIO(data))).tree
                return how(job, meeting, state, pinned=False)


class _Save(Save):
    """Into a folder where Megatron has files of its own."""

    _owed: bytes | None = None  # a `common.pt` that Megatron has not written

    def take_common(self, state: dict[str, Any], folder: Any) -> bytes | None:
        """The bytes of `common.pt`. Without that file, newer versions would look for a stock checkpoint."""
        if COMMON_OBJECT in state:
            stock.save(state.pop(COMMON_OBJECT)[0], buffer := io.BytesIO())
            self._owed = buffer.getvalue()
        if data := self._owed or common.read(folder):
            self._metadata[COMMON_HASH] = common.hash_of(data)
        return data

    def _plan_folder(self, state: commit.FolderState) -> commit.Job:
        def write(meter: Meter) -> None:
            save(store, meter, True)  # as a series' step is, the folder is the checkpoint's whatever is in it
            state.meeting.agree("a save's other files", decide=lambda _: self._tidy(store))

        files = plan.data_files(state.encoded, range(len(state.encoded.items)), self._limit, self._compress)
        save, store = state.saver(files, self._metadata, self._compress), self._place.folder(durable=self._durable)
        return write

    def _tidy(self, store: Store) -> None:
        for name in layout.stock_files(store.folder):
            store.remove(name)
        if self._owed:
            put(store, COMMON, self._owed)
        store.sync()


def _state(sharded: Any) -> dict[str, Any]:
    """Only main replicas: the others may differ from them, and Megatron has chosen who writes what."""
    state: dict[str, Any] = {}
    for one in nested_values(sharded):
        if not is_main_replica(one.replica_id):
            continue
        if isinstance(one, ShardedObject):
            if one.unique_key in state:
                raise MismatchError(f"two main replicas have the key {quote(one.unique_key)}, so nothing was saved.")
            if one.unique_key != COMMON_OBJECT and any(map(is_stateful, nested_values([one.data]))):
                raise UnsupportedError(f"{quote(one.key)} holds an object with a state_dict(). Save that dict instead.")
            state[one.unique_key] = [one.data]  # as the stock strategy wraps it
        elif one.data is None or one.flattened_range is not None:
            raise UnsupportedError(f"{quote(one.key)} has no data, or has a flattened_range.")
        elif not math.prod(one.global_shape):
            state[one.key] = one.data.new_empty(one.global_shape)
        else:
            boxes = state.setdefault(one.key, Boxes(one.global_shape, dtypes.parse(one.dtype), []))
            if boxes.shape != tuple(one.global_shape):
                raise MismatchError(f"the pieces of {quote(one.key)} disagree on its shape, so nothing was saved.")
            boxes.boxes.append((tuple(one.global_offset), _box(one.data.detach(), one.prepend_axis_num)))
    return state


def _box(data: Any, added_axes: int) -> Any:
    shape: Sequence[int] = (1,) * added_axes + tuple(data.shape)
    if "dequantize" in vars(type(data)):  # TransformerEngine's FP8 weights, which the stock strategy widens too
        return Lazy(shape, data.dtype, lambda: data.dequantize().reshape(shape), "torch")
    return data[(None,) * added_axes]


def _request_class() -> Any:
    try:
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest
    except ModuleNotFoundError:  # Megatron has since handed its queue to this package
        from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncRequest
    return AsyncRequest
