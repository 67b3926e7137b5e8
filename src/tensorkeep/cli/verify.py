"""Read every byte of a checkpoint, or of each step of a series, and list all damage."""

import argparse
import errno
from typing import Any

from tensorkeep import inspecting
from tensorkeep.cli import options as shared
from tensorkeep.cli import outcome, terminal
from tensorkeep.cli.terminal import Cell
from tensorkeep.inspecting import Verdict
from tensorkeep.inspecting.steps import Root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--finite", action="store_true", help="also find NaN and infinity")
    shared.add_format(parser)
    shared.add_json(parser)


@outcome.reported
def run(options: argparse.Namespace) -> int:
    progress = terminal.shows_progress()
    if not options.format and (root := inspecting.series_at(options.path)):
        return _run_series(options, root, progress)
    verdict = inspecting.examine(options.path, finite_only=options.finite, format=options.format, progress=progress)
    if options.json:
        terminal.emit_json(_record(shared.shown(options.path), verdict))
    else:
        _show(shared.shown(options.path), verdict)
    return outcome.FINE if verdict.ok else outcome.FOUND


def _run_series(options: argparse.Namespace, root: Root, progress: bool) -> int:
    records = []
    for step, verdict in inspecting.examine_steps(root, finite_only=options.finite, progress=progress):
        records.append({"step": step, **_record(root.path(step), verdict)})
        if not options.json:
            _show(root.path(step), verdict)
    if not records:
        raise FileNotFoundError(errno.ENOENT, "This series has no finished step", root.name)
    bad = sum(not record["ok"] for record in records)
    if options.json:
        report = {"path": root.name, "ok": not bad, "format": "series", "steps": records}
        terminal.emit_json({**report, "unfinished": root.listing.unfinished})
    else:
        terminal.table([f"{root.path(step)}: not finished, and so not checked"] for step in root.listing.unfinished)
        terminal.say(Cell(f"{len(records) - bad:,} of {terminal.counted(len(records), 'step')} OK.", "bold"))
    return outcome.FOUND if bad else outcome.FINE


def _record(name: str, verdict: Verdict) -> dict[str, Any]:
    return {"path": name, "ok": verdict.ok, **verdict._asdict()}


def _show(name: str, verdict: Verdict) -> None:
    if verdict.ok:
        status = Cell("OK", "green") if verdict.checksums else Cell("readable", "yellow")
    else:
        status = Cell("DAMAGED" if verdict.damage else "NOT FINITE", "red")
    facts = f" ({verdict.format}, {terminal.counted(verdict.tensors, 'tensor')}, {terminal.size(verdict.nbytes)})"
    terminal.say(f"{name}: ", status, facts if verdict.format else "")
    terminal.table(([terminal.in_flags(line)] for line in verdict.damage), indent="  ")
    rows = [
        [found.path or "(root)", f"{found.nan:,} NaN and {found.infinite:,} infinite of {found.elements:,}"]
        for found in verdict.not_finite or ()
    ]
    terminal.table(rows, indent="  ")
    if verdict.checksums is False:
        terminal.say(
            f"  This {verdict.format} checkpoint has no checksums: only its structure was checked, and a changed"
        )
        terminal.say("  value would go unnoticed. 'tensorkeep convert' writes one that has them.")
    if verdict.ok and verdict.not_finite is not None:
        terminal.say("  Every number is finite.")
