"""Any checkpoint as a folder that `from_pretrained` loads: the weights, and the small files that go with them."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tensorkeep.arrays import cast
from tensorkeep.arrays.base import host_bytes
from tensorkeep.converting import export_model
from tensorkeep.errors import FormatError, MismatchError, printable, quote, warn
from tensorkeep.integrations.transformers import seals
from tensorkeep.locations import Location
from tensorkeep.stores.local import LocalStore
from tensorkeep.transfer import writes
from tensorkeep.transfer.progress import Meter, Progress
from tensorkeep.tree import patterns
from tensorkeep.tree.patterns import Rename

_Path: TypeAlias = str | os.PathLike[str]
_Files: TypeAlias = _Path | Iterable[_Path] | Mapping[str, _Path | bytes]

_CONFIG = "config.json"
_WRAPPERS = ("module.", "_orig_mod.")
_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")
# Configurations, vocabularies, templates, code and licences: never weights, in whichever format.
_COMPANION = re.compile(
    r"(?!\.)(?!.*\.index\.json)(.*\.(json|txt|model|spm|codes|tiktoken|jinja|py|md)|LICENSE|NOTICE)"
)


def export(
    source: Location,
    folder: _Path,
    *,
    subtree: str | None = None,
    rename: Rename | None = None,
    dtype: Any = None,
    max_file_size: int | str | None = "5GB",
    files: _Files | None = None,
    progress: Progress = None,
) -> None:
    """Stream a model's weights into a folder, as `model.safetensors` or as shards with their index.

    Args:
        source: Whatever `tensorkeep.open` reads, such as a Trainer's checkpoint.
        folder: It is made if it is missing. Older weights in it are replaced, and other files stay.
        subtree: Take the state dict at this path, such as "model".
        rename: `{old_prefix: new_prefix}`, or a function from a saved name to the model's or to None.
        dtype: Cast floating weights, and say so in the `config.json` that is copied.
        max_file_size: The size of a shard: bytes, or text such as "5GB". None writes one file.
        files: What to copy beside the weights: paths of files, paths of model folders whose configuration and
            tokenizer are wanted, or a dict from a name to a path or to bytes. By default, `source` if it is a folder.
        progress: True for a bar, or a function that is given the bytes done and their total.

    Raises:
        MismatchError: The source is not a flat state dict. Nothing has been written.
        CorruptError: The source is damaged.
    """
    if "://" in os.fspath(folder):
        raise ValueError("folder must be a local path, since from_pretrained reads no URL")
    if seals.is_sealed(Path(folder)):
        raise ValueError(
            f"{os.fspath(folder)!r} is a Trainer's checkpoint, and would lose its weights. Use another folder."
        )
    path = Path(os.fsdecode(source)) if isinstance(source, str | bytes | os.PathLike) else None
    if path is not None:
        _check_seal(path)
    contents = _read(files if files is not None else path if path and path.is_dir() else ())
    config = _parse(contents[_CONFIG]) if _CONFIG in contents else {}
    if dtype is not None:
        name = cast.parse_target(dtype).name
        # `from_pretrained` would otherwise cast the weights back.
        if stale := {key: name for key in ("dtype", "torch_dtype") if config.get(key) not in (None, name)}:
            contents[_CONFIG] = f"{json.dumps(config | stale, indent=2)}\n".encode()
    renamed = patterns.renamer(rename or {}, f"{subtree.strip('/')}/" if subtree else "")

    names: set[str | None] = set()

    def flat(path: str) -> str | None:
        if isinstance(name := renamed(path), str) and "/" in name:
            raise MismatchError(
                f"{quote(name)} is not the name of a model's weight, and from_pretrained would pass it over. "
                "Choose the state dict with subtree=, or change the names with rename=."
            )
        names.add(name)
        return name

    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    done = export_model(
        source, folder, subtree=subtree, rename=flat, dtype=dtype, max_file_size=max_file_size, progress=progress
    )
    store = LocalStore(os.path.realpath(folder))
    for name, data in contents.items():
        _replace(store, name, data)
    for prefix in _WRAPPERS:
        if all(name.startswith(prefix) for name in names if name):
            warn(
                f"{printable(os.fspath(folder))}: every name begins with {prefix!r}, as under DDP or torch.compile, so "
                f"from_pretrained would find none of the weights. Export again with rename={ {prefix: ''}!r}."
            )
    if done.ties and config.get("tie_word_embeddings") is False:
        warn(
            f"{printable(os.fspath(folder))}: {', '.join(map(quote, done.ties))} is tied in the checkpoint and so is "
            f"left out, but {_CONFIG} has tie_word_embeddings false. Check that from_pretrained ties it again."
        )


def _check_seal(source: Path) -> None:
    """A Trainer's weights have no checksums of their own, and the new files must not vouch for damaged ones."""
    folder = source.parent if _WEIGHTS.fullmatch(source.name) else source
    if seals.is_sealed(folder) and (damage := seals.find_damage(folder, weights_only=True)):
        raise seals.refusal(folder, damage)


def _read(files: _Files) -> dict[str, bytes]:
    """Before any write, so that a mistyped path costs nothing. Later files take the place of earlier ones."""
    named: dict[str, Any] = dict(files) if isinstance(files, Mapping) else {}
    for path in map(Path, () if named else [files] if isinstance(files, str | os.PathLike) else files):
        if path.is_dir():
            wanted = (file for file in path.iterdir() if _COMPANION.fullmatch(file.name) and file.is_file())
            named |= {file.name: file for file in wanted if file.name not in (seals.STATE, seals.UNFINISHED)}
        else:
            named[path.name] = path
    for name in named:
        if name != Path(name).name or name in ("", "..") or _WEIGHTS.fullmatch(name):
            raise ValueError(f"files= takes plain names of files other than the weights, and {name!r} is not one")
    return {name: given if isinstance(given, bytes) else Path(given).read_bytes() for name, given in named.items()}


def _parse(text: bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise FormatError(f"the {_CONFIG} to be copied is not a JSON object. Mend it, or give another in files=.")
    return config


def _replace(store: LocalStore, name: str, data: bytes) -> None:
    draft = store.draft(name)
    try:
        draft.begin()
        run = writes.Run(name, host_bytes(data), 0, len(data))
        writes.write_file(draft.open(len(data)), 0, [run], lambda digests: bytearray(), Meter())
        draft.commit()
    finally:
        draft.close()
