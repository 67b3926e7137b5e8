"""The verbs."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep import arguments
from tensorkeep.arrays import cast
from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import CorruptError, naming, printable, warn
from tensorkeep.groups import group_of
from tensorkeep.groups.meeting import Meeting
from tensorkeep.locations import Location, Place, StorageOptions
from tensorkeep.ranks import reading
from tensorkeep.saving import Save
from tensorkeep.stores.base import IO
from tensorkeep.transfer import reads
from tensorkeep.transfer.progress import Progress, metering
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder, Options
from tensorkeep.tree.encode import encode
from tensorkeep.tree.patterns import Rename, may_reach
from tensorkeep.tree.permit import Permit
from tensorkeep.tree.selection import Selection

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


def save(
    state: Any,
    dest: Location,
    *,
    metadata: Mapping[str, str] | None = None,
    max_file_size: int | str | None = None,
    compress: bool = False,
    durable: bool = True,
    progress: Progress = None,
    io: IO = "auto",
    storage_options: StorageOptions = None,
    group: Any = None,
    pinned: bool | None = None,
) -> None:
    """Save a state. A path is replaced in one step, and holds either the old checkpoint or the new one.

    Args:
        state: Any nesting of containers, tensors and objects. An object with `state_dict()` and
            `load_state_dict()` is saved as its state dict.
        dest: A path, a URL, or a binary file object, which need not be seekable.
        metadata: Strings to keep in the header, as in safetensors.
        max_file_size: Write a folder whose data files have at most this size: bytes, or text such as "5GB".
        compress: Store the tensors losslessly in less room, where no stock reader can use them.
        durable: Return only once the checkpoint would survive a power cut.
        progress: True for a bar, or a function that is given the bytes done and their total.
        io: "direct" bypasses the page cache where the mount allows it, and "buffered" never does.
        storage_options: Settings for an object store, beyond its standard environment variables.
        group: A torch process group, or "jax". Every rank of it must make the call, and writes its own part of
            one folder. An error on one rank is raised on all.
        pinned: Copy CUDA tensors through pinned memory, on side streams. By default they take a plain copy.

    Raises:
        UnsupportedError: A value cannot be stored. Nothing has been written.
        LimitError: The state is past a limit of the format. Nothing has been written.
        MismatchError: The ranks' states do not make one. Nothing has been written.
    """
    with Meeting(group_of(group)) as meeting:
        job = Save(
            dest,
            metadata=metadata,
            max_file_size=max_file_size,
            compress=compress,
            durable=durable,
            progress=progress,
            io=io,
            storage_options=storage_options,
        )
        with naming(job.name):
            job.run(encode(state, pinned=bool(pinned))) if group is None else job.run_with(meeting, state, bool(pinned))


def save_async(
    state: Any,
    dest: Location,
    *,
    metadata: Mapping[str, str] | None = None,
    max_file_size: int | str | None = None,
    compress: bool = False,
    durable: bool = True,
    progress: Progress = None,
    io: IO = "auto",
    storage_options: StorageOptions = None,
    group: Any = None,
    pinned: bool | None = None,
) -> "Future[None]":
    """Copy a state, and save the copy on a thread. The options are those of `save`.

    One such save is in flight at a time, and exit waits for it. If nobody reads a failure from its future,
    the next `save_async` raises it, as does a `save` to the same place.
    """
    with Meeting(group_of(group)) as meeting:
        job = Save(
            dest,
            metadata=metadata,
            max_file_size=max_file_size,
            compress=compress,
            durable=durable,
            progress=progress,
            io=io,
            storage_options=storage_options,
        )
        with naming(job.name):
            if group is None:
                return job.start(encode(state, pinned=bool(pinned)))
            return job.start_with(meeting, state, bool(pinned))


def load(
    source: Location,
    *,
    subtree: str | None = None,
    only: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    device: Any = None,
    dtype: Any = None,
    framework: str | None = None,
    mmap: bool = False,
    verify: bool | None = None,
    allow: Iterable[Any] = (),
    trust: bool = False,
    format: str | None = None,
    progress: Progress = None,
    io: IO = "auto",
    storage_options: StorageOptions = None,
    group: Any = None,
    pinned: bool | None = None,
) -> Any:
    """Load a state as it was saved: types, key order, bits, strides and ties.

    Args:
        source: A path, a URL, or a binary file object, which need not be seekable.
        subtree: Return only the part at this path, such as "model".
        only: Keep only the leaves whose path matches one of these globs.
        rename: `{old_prefix: new_prefix}`, or a function from a path to a new one or to None.
        device: Where tensors go: a torch device, or a JAX device or sharding. By default, torch's go to the CPU.
        dtype: Cast floating tensors of 16 bits or more, except 0-d ones and those inside objects.
        framework: "numpy", "torch" or "jax". By default, each tensor returns in the one that saved it.
        mmap: Map the file copy-on-write, and so read it only as it is used.
        verify: Check every byte against its checksum. By default yes, except for what is mapped.
        allow: Classes, functions or dotted names that may be built. Any other object is an `Opaque`.
        trust: Build anything, as pickle would. A file can then run any code.
        format: The name of one, such as "torch". By default, the content tells.
        progress: True for a bar, or a function that is given the bytes done and their total.
        io: "direct" bypasses the page cache where the mount allows it, and "buffered" never does.
        storage_options: Settings for an object store, beyond its standard environment variables.
        group: A torch process group, or "jax". Each rank loads the whole state, with its own `PerRank` values.
        pinned: Copy CUDA tensors through pinned memory, on side streams. By default they take a plain copy.

    Raises:
        CorruptError: The checkpoint is damaged.
        FormatError: It is not a checkpoint, or it comes from a newer release.
        MismatchError: `subtree` or `only` matches nothing, `rename` collides, or `dtype` overflows.
    """
    permit = Permit(allow, trust=trust)
    target_device = arguments.device(device, framework)
    target_dtype = None if dtype is None else cast.parse_target(dtype)
    globs = None if only is None else [only] if isinstance(only, str) else list(only)

    def narrow(opened: Source, meeting: Meeting) -> None:
        if group is None:
            opened.narrow(may_reach(subtree, globs), None)
        else:
            opened.narrow(may_reach(subtree, globs) if opened.ranks == meeting.size else _nowhere, meeting.rank)

    def read(opened: Source, meeting: Meeting) -> Any:
        if subtree is None and only is None:
            opened.check_length()
        selection = Selection(opened.manifest, subtree)
        if globs is not None:
            selection.keep(globs)
        if rename is not None:
            selection.rename(rename)
        with metering(progress, "loading") as meter:
            options = Options(permit, framework, target_dtype, target_device, mmap, verify, meter, bool(pinned))
            builder = Builder(opened, selection.nodes, selection.root, options)
            (state,) = builder.build([selection.root])
        builder.warn_of_opaque()
        return state

    return reading.read(group, lambda: Place(source, "read", io, storage_options), format, read, narrow)


def restore(
    target: T,
    source: Location,
    *,
    subtree: str | None = None,
    skip: str | Iterable[str] = (),
    rename: Rename | None = None,
    strict: bool = True,
    dtype: Any = None,
    allow: Iterable[Any] = (),
    trust: bool = False,
    progress: Progress = None,
    io: IO = "auto",
    storage_options: StorageOptions = None,
    group: Any = None,
    pinned: bool | None = None,
) -> T:
    """Fill `target` in place from a checkpoint, and return it. What is immutable in it is rebuilt.

    Args:
        target: A state like the saved one: containers of models, optimizers, tensors and plain values.
        source: A path, a URL, or a binary file object, which need not be seekable.
        subtree: Restore from the part at this path, such as "model".
        skip: Globs of paths that are neither read nor changed.
        rename: `{old_prefix: new_prefix}`, or a function from a saved path to the target's or to None.
        strict: If False, what does not fit is skipped and listed in one warning.
        dtype: Let floating tensors be cast to this dtype, where the target has it.
        allow: Classes, functions or dotted names that may be built.
        trust: Build anything, as pickle would. A file can then run any code.
        progress: True for a bar, or a function that is given the bytes done and their total.
        io: "direct" bypasses the page cache where the mount allows it, and "buffered" never does.
        storage_options: Settings for an object store, beyond its standard environment variables.
        group: A torch process group, or "jax". Every rank of it must make the call, and reads only its own part.
            An error on one rank is raised on all.
        pinned: Copy CUDA tensors through pinned memory, on side streams. By default they take a plain copy.

    Raises:
        MismatchError: The target does not fit. It lists every difference, and nothing has changed.
        CorruptError: The checkpoint is damaged. It says so if the target may be partly written.
    """
    from tensorkeep import restoring

    permit = Permit(allow, trust=trust)
    target_dtype = None if dtype is None else cast.parse_target(dtype)
    globs = [skip] if isinstance(skip, str) else list(skip)

    def narrow(opened: Source, meeting: Meeting) -> None:
        wanted = may_reach(subtree, None, globs if rename is None else ())
        if opened.ranks == meeting.size:
            opened.narrow(wanted, meeting.rank)
        else:
            opened.narrow(wanted if group is None else _nowhere, None)

    def fill(opened: Source, meeting: Meeting) -> T:
        if subtree is None and not globs:
            opened.check_length()
        with metering(progress, "restoring") as meter:
            options = Options(permit, dtype=target_dtype, meter=meter, pinned=bool(pinned))
            return restoring.restore(
                target, opened, options, meeting, subtree=subtree, skip=globs, rename=rename, strict=strict
            )

    return reading.read(group, lambda: Place(source, "read", io, storage_options), None, fill, narrow, hold=True)


def open(
    source: Location, *, format: str | None = None, io: IO = "auto", storage_options: StorageOptions = None
) -> Checkpoint:
    """Read a checkpoint's index, and leave its tensors to be read or sliced on demand.

    A file object that cannot seek keeps in memory what has been read past, until the checkpoint is closed.
    """
    place = Place(source, "read", io, storage_options)
    with naming(place.name):
        opened = place.open(format, hold=True)
        try:
            opened.check_length()
        except BaseException:
            opened.close()
            raise
    return Checkpoint(opened)


def verify(
    source: Location,
    *,
    progress: Progress = None,
    io: IO = "auto",
    storage_options: StorageOptions = None,
    group: Any = None,
) -> None:
    """Read every byte of a checkpoint, in little memory. With `group`, its ranks share the work.

    Raises:
        CorruptError: It lists all the damage.
    """

    def survey(opened: Source, meeting: Meeting) -> None:
        opened.surveyed = slice(meeting.rank, None, meeting.size)
        with metering(progress, "verifying") as meter:
            damage = reading.pooled(meeting, reads.find_damage(opened, meter))
        if damage:
            lines = "".join(f"\n  {line}" for line in damage)
            raise CorruptError(f"the checkpoint is damaged:{lines}\nOther tensors can still be read with only=[...].")
        if not opened.has_checksums:
            warn(f"{printable(opened.name)}: {opened.format} has no checksums, so only its structure was checked.")

    reading.read(group, lambda: Place(source, "read", io, storage_options), None, survey)


def _nowhere(path: str) -> bool:
    return False
