"""Tells whether a Trainer's checkpoint is whole. A seal lists each of its files, with its size and checksum.

The files keep their own formats, so the stock Trainer, `from_pretrained`, DeepSpeed and PEFT read them as before.
"""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from tensorkeep import api
from tensorkeep.errors import CorruptError, FormatError, TensorkeepWarning, printable, quote
from tensorkeep.format.header import CHUNK_BYTES, chunk_count, digest
from tensorkeep.memory import Bytes
from tensorkeep.stores import system
from tensorkeep.stores.local import LocalStore
from tensorkeep.transfer import reads
from tensorkeep.transfer.source import Extent

SEAL = "checksums.tensorkeep"
STATE = "trainer_state.json"  # the last file that the stock Trainer writes
UNFINISHED = "checkpoint-is-incomplete.txt"  # it writes this one first, in a save on SIGTERM
TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth")

_WEIGHTS = re.compile(r"(.+/)?((adapter_|pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?|.*model_states\.pt)")
_DISTRIBUTED_WEIGHTS = re.compile(r"pytorch_model_fsdp[^/]*/.+")
_OPTIMIZER = re.compile(r"optimizer.*|.*optim_states\.pt|rank\d+-of-\d+-optimizer\.pt")


def seal(folder: Path) -> None:
    """Make all that is in the folder durable, and then the seal."""
    files = {}
    for name in _files(folder):
        with open(folder / name, "rb+" if os.name == "nt" else "rb") as file:
            system.sync(file.fileno())
        files[name] = _measure(folder, name)
    for inner, _, _ in os.walk(folder):
        system.sync_folder(inner)
    api.save({"files": files, "chunk_size": CHUNK_BYTES}, folder / SEAL)


def is_sealed(folder: Path) -> bool:
    return os.path.lexists(folder / SEAL)


def is_finished(folder: Path) -> bool:
    """Whether its writer got to the end, whatever has happened to it since."""
    return is_sealed(folder) or ((folder / STATE).exists() and not (folder / UNFINISHED).exists())


def find_damage(folder: Path, *, weights_only: bool) -> list[str]:
    """`weights_only` is for a caller that needs no optimizer. A sealed folder is otherwise checked in full."""
    return list((_against_seal if is_sealed(folder) else _without_seal)(folder, weights_only))


def refusal(folder: Path, damage: list[str]) -> CorruptError:
    lines = "".join(f"\n  {line}" for line in damage)
    return CorruptError(
        f"{printable(str(folder))}: this checkpoint is not whole, and has not been loaded:{lines}\n"
        'Use another: resume_from_checkpoint="auto" takes the newest whole one.'
    )


def lacking(folder: Path) -> list[str]:
    """What a resumed run needs besides the weights, and the stock Trainer goes on without."""
    names = _files(folder)
    needed = {"optimizer.pt": _OPTIMIZER, "rng_state.pth": re.compile(r"rng_state(_\d+)?\.pth")}
    if "latest" not in names:  # DeepSpeed may keep the scheduler in its own files
        needed["scheduler.pt"] = re.compile(r"scheduler\.pt")
    return [name for name, pattern in needed.items() if not any(map(pattern.fullmatch, names))]


def _against_seal(folder: Path, weights_only: bool) -> Iterator[str]:
    try:
        record = api.load(folder / SEAL, format="tensorkeep")
    except (CorruptError, FormatError, FileNotFoundError) as error:
        yield f"{quote(SEAL)} cannot be read ({error})"
        return
    for name, (size, checksum) in record["files"].items():
        if weights_only and TRAINING_STATE.fullmatch(name):
            continue
        if not (folder / name).is_file():
            yield f"{quote(name)} is missing"
        elif (found := (folder / name).stat().st_size) != size:
            yield f"{quote(name)} has {found:,} bytes, and was written with {size:,}"
        elif _measure(folder, name, record["chunk_size"]) != (size, checksum):
            yield f"{quote(name)} fails its checksum"


def _without_seal(folder: Path, weights_only: bool) -> Iterator[str]:
    """As much as the files' own formats can tell."""
    if not is_finished(folder):
        yield "it was never finished"
        return
    names = _files(folder)
    if not any(_WEIGHTS.fullmatch(name) or _DISTRIBUTED_WEIGHTS.fullmatch(name) for name in names):
        yield "the weights are missing"
    for name in names:
        if (
            name.endswith(".safetensors")
            or _WEIGHTS.fullmatch(name)
            or (TRAINING_STATE.fullmatch(name) and not weights_only)
        ):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", TensorkeepWarning)  # the caller says once that it has no seal
                    api.verify(folder / name)
            except (CorruptError, FormatError) as error:
                yield f"{quote(name)} cannot be read ({error})"
    try:
        json.loads((folder / STATE).read_bytes())
    except ValueError:
        yield f"{quote(STATE)} is not JSON"


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _measure(folder: Path, name: str, chunk_size: int = CHUNK_BYTES) -> tuple[int, str]:
    """A file's size, and the hash of its chunks' hashes."""
    with closing(LocalStore(str(folder)).open(name)) as reader:
        size = reader.size or 0
        digests = [b""] * chunk_count(size, chunk_size)

        def record(number: int, data: Bytes) -> None:
            digests[number] = digest(data)

        chunks = reads.cut(Extent(name, reader, 0, size, chunk_size, None), 0, size)
        reads.execute(
            reads.Read(read.extent, read.start, read.stop, partial(record, number))
            for number, read in enumerate(chunks)
        )
    return size, digest(memoryview(b"".join(digests))).hex()
