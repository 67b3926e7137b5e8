"""Streams a checkpoint of any format into another. No framework is imported, and no object is built.

A conversion is planned in full before its first write, so what the target cannot hold is refused with nothing
written. The result replaces `dest` in one step, also when that is the source.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorkeep import arguments, foreign
from tensorkeep.converting import flat, to_native, to_npz, to_safetensors, to_torch, torch_storages
from tensorkeep.converting.choice import Choice, Request, some
from tensorkeep.converting.to_safetensors import ModelFolder
from tensorkeep.errors import FormatError, naming
from tensorkeep.locations import Location, Place
from tensorkeep.saving import Save
from tensorkeep.transfer.progress import Progress, metering
from tensorkeep.transfer.resend import Writable
from tensorkeep.transfer.source import Source
from tensorkeep.tree.patterns import Rename

TARGETS = ("tensorkeep", "safetensors", "torch", "npz")
# In these, an array is NumPy's because whoever saved it had one. In the others, that is only how the format loads.
_RECORD_FRAMEWORKS = ("tensorkeep", "torch", "pickle", "dcp")
_PT = {"format": "pt"}  # transformers refuses a file without it


class Converted(NamedTuple):
    files: list[str]  # the names within a model folder
    tensors: int
    nbytes: int  # of the tensors, ties counted once
    ties: dict[str, str]  # each name that was left out, and the name under which its tensor is
    notes: list[str]  # what the target had no place for, beside values


def convert(
    source: Location,
    dest: Location,
    to: str = "tensorkeep",
    *,
    subtree: str | None = None,
    only: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    dtype: Any = None,
    max_file_size: int | str | None = None,
    compress: bool = False,
    tensors_only: bool = False,
    as_torch: bool = False,
    format: str | None = None,
    progress: Progress = None,
) -> Converted:
    """`tensors_only` leaves other values out of safetensors and npz. `as_torch` makes torch tensors of arrays."""
    place, limit = Place(dest, "write"), arguments.file_size(max_file_size)
    request = Request.checked(subtree, only, rename, dtype)
    if to not in TARGETS:
        raise ValueError(f"cannot convert to {to!r}: choose from {', '.join(TARGETS)}")
    if limit and to in ("torch", "npz"):
        raise ValueError(f"max_file_size= makes a folder, and {to} is one file. Convert to tensorkeep or safetensors.")
    if compress and to != "tensorkeep":
        raise ValueError(f"only tensorkeep's own format is compressed, and {to} is not")
    if tensors_only and to in ("tensorkeep", "torch"):
        raise ValueError(f"{to} holds every kind of value, so none is left out. Choose paths with only=.")

    def write(opened: Source) -> Converted:
        choice, metadata = Choice(opened, request), opened.metadata
        if as_torch or (to == "torch" and opened.format not in _RECORD_FRAMEWORKS):
            for index, array in choice.arrays.items():
                if index not in choice.inside and not array.node.prng and torch_storages.has_dtype(array.dtype):
                    choice.move(index, "torch")
        if to == "tensorkeep":
            save = Save(dest, metadata=metadata, max_file_size=limit, compress=compress, progress=progress)
            save.run(to_native.whole(choice))
            return _done(choice)
        choice.note_keys(to)
        if to != "safetensors" and (lost := [key for key in metadata if key not in _PT]):
            choice.notes.append(f"{to} has no place for the metadata {some(lost, 50)}.")
        if to == "torch":
            return _write_file(choice, to_torch.file(choice), place, progress)
        found = flat.flatten(choice, to_npz.TARGET if to == "npz" else to_safetensors.TARGET, tensors_only=tensors_only)
        flat.note_copies(choice, found, to)
        if to == "npz":
            return _write_file(choice, to_npz.file(found.entries), place, progress)
        if limit is None:
            return _write_file(choice, to_safetensors.plain_file(found.entries, _PT | metadata), place, progress)
        model = ModelFolder(found.entries, _PT | metadata, limit, checksums=False, lone=False)
        return _write_model(choice, model, place, progress)

    return Place(source, "read").read(format, write, hold=True)


def export_model(
    source: Location,
    folder: Location,
    *,
    subtree: str | None = None,
    only: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    dtype: Any = None,
    max_file_size: int | str | None = None,
    checksums: bool = True,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = None,
) -> Converted:
    """Write the weights of a Hugging Face model folder, and leave its other files alone.

    A tied weight is stored under its first name. With `checksums`, each shard is a tensorkeep file too.
    """
    place, limit = Place(folder, "write"), arguments.file_size(max_file_size)
    request, fields = Request.checked(subtree, only, rename, dtype), _PT | arguments.metadata(metadata)

    def write(opened: Source) -> Converted:
        choice = Choice(opened, request)
        choice.note_keys("safetensors")
        found = flat.flatten(choice, to_safetensors.TARGET)
        entries = {name: array for name, array in found.entries.items() if name not in found.ties}
        model = ModelFolder(entries, fields, limit, checksums=checksums, lone=True)
        return _write_model(choice, model, place, progress)._replace(ties=found.ties)

    return Place(source, "read").read(None, write, hold=True)


def _write_file(choice: Choice, file: Writable, place: Place, progress: Progress) -> Converted:
    with naming(place.name), metering(progress, "converting") as meter:
        if place.kind(to_write=True) == "folder":
            raise FormatError("this names a folder, and the result is one file. Give a file's path.")
        meter.expect(file.size)
        place.file_writer()(file, meter)
    return _done(choice)


def _write_model(choice: Choice, model: ModelFolder, place: Place, progress: Progress) -> Converted:
    with naming(place.name), metering(progress, "converting") as meter:
        if place.kind(to_write=True) not in ("folder", "missing"):
            raise FormatError("this is a file, and a model in shards is a folder. Remove it, or use a new path.")
        with (store := place.folder()).ensure():
            if foreign.is_other_folder(place.name, store):
                raise FormatError(
                    "this is a DCP or Orbax folder, and readers would go on finding that. Use another folder."
                )
            model.write(store, meter)
    if model.oversized:
        choice.notes.append(f"safetensors cannot cut a tensor, so these have a larger file: {some(model.oversized)}.")
    return _done(choice)._replace(files=model.names)


def _done(choice: Choice) -> Converted:
    sizes = {array.geometry if array.nbytes else index: array.nbytes for index, array in choice.arrays.items()}
    return Converted([], len(sizes), sum(sizes.values()), {}, choice.notes)
