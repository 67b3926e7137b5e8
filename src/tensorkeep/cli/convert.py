"""Stream a checkpoint of any format into another. DEST is replaced in one step, and may be SRC."""

import argparse
import os

from tensorkeep import converting
from tensorkeep.cli import options as shared
from tensorkeep.cli import outcome, terminal

_SUFFIXES = {".pt": "torch", ".pth": "torch", ".bin": "torch", ".ckpt": "torch", ".npz": "npz"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC")
    parser.add_argument("dest", metavar="DEST")
    parser.add_argument("--to", choices=converting.TARGETS, help="by default tensorkeep, whatever DEST's name")
    shared.add_selection(parser)
    parser.add_argument(
        "--rename", metavar="OLD=NEW", action="append", type=_rule, help="replace a path's prefix; may be repeated"
    )
    parser.add_argument("--dtype", help="cast floating tensors, such as to bfloat16")
    parser.add_argument("--max-file-size", metavar="SIZE", help="write a folder of files of at most 5GB, 512MiB, ...")
    parser.add_argument("--compress", action="store_true", help="for tensorkeep: compress, without loss")
    parser.add_argument(
        "--tensors-only", action="store_true", help="for safetensors and npz: leave out, and list, all other values"
    )
    parser.add_argument("--as-torch", action="store_true", help="make torch tensors of NumPy arrays")
    shared.add_format(parser)
    shared.add_json(parser)


@outcome.reported
def run(options: argparse.Namespace) -> int:
    to, rules = options.to or "tensorkeep", dict(options.rename or ())
    if len(rules) < len(set(options.rename or ())):
        raise ValueError("--rename gives one prefix two new names")
    done = converting.convert(
        options.source,
        options.dest,
        to,
        subtree=options.subtree,
        only=options.only,
        rename=rules or None,
        dtype=options.dtype,
        max_file_size=options.max_file_size,
        compress=options.compress,
        tensors_only=options.tensors_only,
        as_torch=options.as_torch,
        format=options.format,
        progress=terminal.shows_progress(),
    )
    notes, name = list(done.notes), shared.shown(options.dest)
    if not options.to and (usual := _SUFFIXES.get(os.path.splitext(name)[1].lower())):
        notes.append(
            f"this is a tensorkeep file, whatever its name. For one that {usual} readers take, add --to {usual}."
        )
    for note in notes:
        terminal.tell("note", note)
    if _is_stdout(options.dest):
        return outcome.FINE
    if options.json:
        report = {"path": name, "format": to, "tensors": done.tensors, "nbytes": done.nbytes}
        terminal.emit_json({**report, "notes": notes})
    else:
        terminal.say(f"{name}: {to}, {terminal.counted(done.tensors, 'tensor')}, {terminal.size(done.nbytes)}")
    return outcome.FINE


def _rule(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW. To remove a prefix, leave NEW empty: module.=")
    return old, new


def _is_stdout(path: str) -> bool:
    """A report must not follow the checkpoint down a pipe."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(1))
    except OSError:
        return False
