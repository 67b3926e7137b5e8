"""The steps of a distributed save, carried by DCP's own collectives.

DCP calls no hook when a save fails. So a rank reports its error as its result, and `finish` raises it and clears away.
"""

import dataclasses
import errno
import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensorkeep import arguments
from tensorkeep.errors import FormatError, MismatchError, TensorkeepError, naming, quote
from tensorkeep.format.manifest import Manifest
from tensorkeep.groups.failures import Failure
from tensorkeep.groups.meeting import Message
from tensorkeep.integrations.dcp import items, keys, nesting
from tensorkeep.integrations.dcp.folder import Folder, put
from tensorkeep.locations import Place, StorageOptions
from tensorkeep.native import plan
from tensorkeep.native.folder import MANIFEST
from tensorkeep.ranks import messages
from tensorkeep.ranks.collective import RankCommit, seeing
from tensorkeep.ranks.coordinator import Coordinator
from tensorkeep.ranks.share import Share
from tensorkeep.stores.base import IO, Store
from tensorkeep.transfer.progress import Meter
from tensorkeep.tree.encode import encode

# torchtitan knows a DCP checkpoint by this name, and starts afresh if it finds none.
_SIGN = ".metadata"
_SIGN_TEXT = b"# This is a tensorkeep checkpoint. Load it with tensorkeep.integrations.dcp.Reader(path).\n"
# Batch norm's statistics differ between the ranks of DDP, whose next forward pass gives all of them the first one's.
_FIRST_RANKS = ("running_mean", "running_var", "num_batches_tracked")
_MOST_LISTED = 20


class _Orders(NamedTuple):
    """From the coordinator to one rank."""

    token: str
    size: int
    said: Message
    assignment: bytes
    replicas: list[MetadataIndex]


class _Done(NamedTuple):
    report: Message
    values: bytes  # the manifest of a flat dict
    raw: list[str]
    digests: dict[MetadataIndex, bytes]


class _Save:
    """One rank's, from its set-up on. When it is dropped, so is a draft that was never committed."""

    coordinator: Coordinator  # on rank 0

    def __init__(self, place: Place, store: Store, rank: int) -> None:
        self.place, self.store, self.rank = place, store, rank
        self.held: dict[MetadataIndex, dcp.WriteItem] = {}  # before the planner drops replicas
        self.commit = RankCommit(store)
        weakref.finalize(self, self.commit.__exit__, GeneratorExit, GeneratorExit(), None)


class Writer(Folder, dcp.StorageWriter):
    """Takes the place of `FileSystemWriter`, and writes a tensorkeep folder: checked, atomic and without pickle.

    Args:
        path: A path or a URL. DCP's `checkpoint_id=` replaces it.
        overwrite: If False, a checkpoint that is already there is a `FileExistsError`.
        compare_replicas: Refuse a save in which ranks have different values under one key. DCP keeps only one.

    The other options are those of `tensorkeep.save`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = True,
        compare_replicas: bool = True,
        metadata: Mapping[str, str] | None = None,
        max_file_size: int | str | None = None,
        compress: bool = False,
        durable: bool = True,
        io: IO = "auto",
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(path, io, storage_options)
        self._overwrite, self._compare = overwrite, compare_replicas
        self._metadata, self._limit = arguments.metadata(metadata), arguments.file_size(max_file_size)
        self._compress, self._durable = compress, durable
        self._thread = threading.local()  # each `async_save` runs on a thread of its own

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = {**state, "_thread": threading.local()}

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("a commit has to wait for every rank, so Writer cannot go with use_collectives=False")
        place = self._place("write")
        self._thread.save = _Save(place, place.folder(durable=self._durable), kwargs.get("rank", 0))

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._thread.save.held = held = {item.index: item for item in plan.items}
        return dataclasses.replace(plan, storage_data=list(held))

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        save: _Save = self._thread.save
        if not all(getattr(one, "usable", True) for one in plans):
            raise ValueError("this plan was cached for another writer. Make the planner without enable_plan_caching.")
        shares, replicas = _share_out(plans)
        with naming(save.place.name), ExitStack() as unless_begun:
            unless_begun.push(save.commit)
            said = [messages.describe(items.tensors(share, lambda item: None)) for share in shares]
            save.coordinator = Coordinator(said)
            assignments = _assignments(save.coordinator)
            token = self._begin(save)
            unless_begun.pop_all()
        return [
            dataclasses.replace(
                one,
                items=share,
                storage_data=_Orders(
                    token, len(plans), own, assignments[messages.key_of(own.common)], alike if self._compare else []
                ),
            )
            for one, share, own, alike in zip(plans, shares, said, replicas, strict=True)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        save: _Save = self._thread.save
        outcome: _Done | Failure
        try:
            with naming(save.place.name):
                outcome = self._write(save, plan, planner)
        except Exception as error:
            outcome = Failure.of(save.rank, error)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), 0, outcome)])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        save: _Save = self._thread.save
        outcomes = [result.storage_data for (result,) in results]
        with naming(save.place.name), save.commit:
            if failure := next((one for one in outcomes if isinstance(one, Failure)), None):
                raise failure.error()
            _refuse_differences(outcomes)
            manifest = save.coordinator.finish([done.report for done in outcomes])
            nesting.nest(manifest, [msgspec.msgpack.decode(done.values, type=Manifest) for done in outcomes], metadata)
            raw = [key for done in outcomes for key in done.raw]
            save.commit.commit(
                manifest, self._metadata | ({keys.RAW: msgspec.json.encode(raw).decode()} if raw else {})
            )
            put(save.store, _SIGN, _SIGN_TEXT)
        del self._thread.save

    def _begin(self, save: _Save) -> str:
        save.commit.enter_context(save.store.ensure(parents=True))
        if save.place.kind(to_write=True) not in ("folder", "missing"):
            raise FormatError("this is a file, and DCP would make it a folder. Use a new path.")
        if not self._overwrite and MANIFEST in save.store.names():
            raise FileExistsError(errno.EEXIST, "A checkpoint is already there, and overwrite=False", save.place.name)
        return save.commit.begin()

    def _write(self, save: _Save, final: dcp.SavePlan, planner: Any) -> _Done:
        _forget_cached_plans(planner)
        orders, state = final.storage_data, items.tensors(final.items, planner.resolve_data)
        if not isinstance(orders, _Orders) or messages.describe(state) != orders.said:
            raise TensorkeepError("the planner's finish_plan has changed the plan's tensors, or its storage_data.")
        digests = {index: items.digest(save.held[index], planner) for index in orders.replicas}
        share = Share(state, orders.said, orders.assignment, save.rank, orders.size)
        share.encoded.items[:] = [
            one._replace(content=items.made(one.content, one.name)) for one in share.encoded.items
        ]
        found = {item.index.fqn: items.value(item, planner) for item in final.items if item.tensor_data is None}
        values = encode({key: value for key, (value, _) in found.items()}, as_objects=True)
        files = plan.data_files(share.encoded, range(len(share.encoded.items)), self._limit, self._compress)
        files += plan.data_files(values, range(len(values.items)), self._limit, self._compress, len(files))
        report = share.write(seeing(save.store, orders.token), orders.token, files, Meter())
        raw = [key for key, (_, is_raw) in found.items() if is_raw]
        return _Done(report, msgspec.msgpack.encode(values.manifest), raw, digests)


def _share_out(plans: list[dcp.SavePlan]) -> tuple[list[list[dcp.WriteItem]], list[list[MetadataIndex]]]:
    """For each rank: what it writes, and what it holds that others hold too."""
    holders: dict[MetadataIndex, list[int]] = {}
    for rank, one in enumerate(plans):
        for index in one.storage_data or ():
            holders.setdefault(index, []).append(rank)
    shares: list[list[dcp.WriteItem]] = [[] for _ in plans]
    replicas: list[list[MetadataIndex]] = [[] for _ in plans]
    written = set()
    for rank, one in enumerate(plans):
        for item in one.items:
            if item.index in written:  # by a planner that keeps replicas
                continue
            written.add(item.index)
            ranks, is_led = holders.get(item.index, [rank]), item.index.fqn.endswith(_FIRST_RANKS)
            shares[ranks[0] if is_led else rank].append(item)
            for holder in ranks if len(ranks) > 1 and not is_led else ():
                replicas[holder].append(item.index)
    return shares, replicas


def _assignments(coordinator: Coordinator) -> dict[str, bytes]:
    """By a description's key. DCP sends each rank a copy, which therefore has only that rank's tasks."""
    whole = msgspec.msgpack.decode(coordinator.assignment(), type=messages.Assignment)
    parts = {key: msgspec.structs.replace(whole, tasks={key: tasks}) for key, tasks in whole.tasks.items()}
    return {key: msgspec.msgpack.encode(part) for key, part in parts.items()}


def _refuse_differences(outcomes: list[_Done]) -> None:
    first: dict[MetadataIndex, tuple[int, bytes]] = {}
    lines: dict[str, str] = {}
    for rank, done in enumerate(outcomes):
        for index, digest in done.digests.items():
            other, expected = first.setdefault(index, (rank, digest))
            if digest != expected:
                lines.setdefault(index.fqn, f"\n  {quote(index.fqn)} differs between rank {other} and rank {rank}")
    if lines:
        raise MismatchError(
            "the ranks have different values under the same keys, of which DCP would keep one, so nothing was saved:"
            f"{''.join(list(lines.values())[:_MOST_LISTED])}\n"
            "Put the rank into the key of what each has for itself, or pass compare_replicas=False."
        )


def _forget_cached_plans(planner: Any) -> None:
    """A planner that caches would hand the next save this one's orders."""
    if getattr(planner, "_enable_plan_caching", False):
        for cache in (planner._cached_save_plan, planner._cached_all_plans):
            cache.pop(planner._cached_plans_key, None)
