"""List the paths that were added, removed or changed from A to B. The two may be of different formats."""

import argparse
import dataclasses
from typing import Any

from tensorkeep import comparing
from tensorkeep.cli import options as shared
from tensorkeep.cli import outcome, terminal
from tensorkeep.cli.terminal import Cell, Row
from tensorkeep.comparing import Difference
from tensorkeep.comparing.numbers import Gap


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A")
    parser.add_argument("second", metavar="B")
    parser.add_argument("--atol", type=float, default=0.0, help="numbers are equal if |a - b| <= ATOL + RTOL * |b|")
    parser.add_argument("--rtol", type=float, default=0.0, help="see --atol; both are 0 by default")
    parser.add_argument("--ignore-dtype", action="store_true", help="compare numbers by their values alone")
    shared.add_selection(parser)
    shared.add_json(parser)


@outcome.reported
def run(options: argparse.Namespace) -> int:
    differences, same, within = comparing.compare(
        options.first,
        options.second,
        atol=options.atol,
        rtol=options.rtol,
        ignore_dtype=options.ignore_dtype,
        subtree=options.subtree,
        only=options.only,
        progress=terminal.shows_progress(),
    )
    groups: dict[str, list[Difference]] = {"added": [], "removed": [], "changed": []}
    for difference in differences:
        groups.get(difference.change, groups["changed"]).append(difference)
    overall = Gap()
    for gap in (within, *(difference.gap for difference in differences)):
        overall.add(gap or Gap())
    if options.json:
        report = {name: list(map(_record, group)) for name, group in groups.items()}
        maxima = {"max_abs": overall.max_abs or 0.0, "max_rel": overall.max_rel or 0.0}
        terminal.emit_json({"equal": not differences, **report, "same": same, **maxima})
    else:
        terminal.table(map(_row, differences))
        counts = ", ".join(f"{len(group):,} {name}" for name, group in groups.items() if group)
        lead = f"{counts}, {same:,} the same" if differences else f"No differences in {terminal.counted(same, 'value')}"
        beyond = " beyond the tolerance" if overall.max_abs and not differences else ""
        terminal.say(Cell(lead + beyond, "bold"), f"; {_maxima(overall)}." if overall.max_abs else ".")
    return outcome.FOUND if differences else outcome.FINE


def _record(difference: Difference) -> dict[str, Any]:
    fields = {name: value for name, value in difference._asdict().items() if value is not None and name != "gap"}
    return fields | (dataclasses.asdict(difference.gap) if difference.gap else {})


def _row(difference: Difference) -> Row:
    path, change, before, after, gap = difference
    path = path or "(root)"
    if before is None or after is None:
        return [Cell("+", "green") if before is None else Cell("-", "red"), path, before or after or ""]
    shown = before if before == after else f"{before} -> {after}"
    facts = []
    if gap and gap.elements > 1:
        facts.append(f"{gap.differing:,} of {gap.elements:,} differ")
        facts += [f"{gap.not_finite:,} by NaN or infinity"] if gap.not_finite else []
    if gap and gap.max_abs:
        facts.append(_maxima(gap))
    if not facts and before == after:
        facts.append("the contents differ")
    return [Cell("~", "yellow"), path, f"key {shown}" if change == "key" else shown, ", ".join(facts)]


def _maxima(gap: Gap) -> str:
    return f"max abs {gap.max_abs:.4g}, max rel {gap.max_rel:.4g}"
