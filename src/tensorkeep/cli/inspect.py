"""Show what a checkpoint holds, or the steps of a series. Only indexes are read."""

import argparse
from collections import Counter
from typing import Any

from tensorkeep import inspecting
from tensorkeep.cli import options as shared
from tensorkeep.cli import outcome, terminal
from tensorkeep.cli.terminal import Cell, Row
from tensorkeep.errors import printable
from tensorkeep.inspecting import Description, outline
from tensorkeep.inspecting.outline import Line
from tensorkeep.inspecting.steps import StepInfo

_LARGEST = 5
_MOST_LISTED = 10
_LONGEST_TEXT = 100
_BAR_CELLS = 16
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_GUIDES = ("│  ", "   ", "├─ ", "└─ ")
_ASCII_GUIDES = ("|  ", "   ", "|- ", "`- ")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    shared.add_selection(parser)
    parser.add_argument("--depth", type=int, metavar="N", help="show only the first N levels of the tree")
    parser.add_argument("--all", action="store_true", help="fold nothing, and leave nothing out")
    shared.add_format(parser)
    shared.add_json(parser)


@outcome.reported
def run(options: argparse.Namespace) -> int:
    if options.depth is not None and options.depth < 1:
        raise ValueError("--depth must be at least 1")
    root = None if options.format else inspecting.series_at(options.path)
    steps = root.describe() if root else []
    damage = [f"{step.path}: {step.damage}" for step in steps if step.damage]
    path = next((step.path for step in reversed(steps) if not step.damage), None) if root else options.path
    record = None
    if root and not options.json:
        _show_steps(root.name, steps, root.listing.unfinished)
    if path is not None:
        found = inspecting.describe(path, subtree=options.subtree, only=options.only, format=options.format)
        path = shared.shown(path)
        damage += [f"{path}: {line}" for line in found.damage]
        if options.json:
            record = {"path": path, **_record(found)}
        else:
            _show_totals(path, found)
            _show_tree(list(outline.lines(found.contents, everything=options.all, depth=options.depth)))
            _show_lists(found, None if options.all else _MOST_LISTED)
    if options.json and root:
        sizes = {"stored_bytes": sum(step.new_bytes or 0 for step in steps), "unfinished": root.listing.unfinished}
        record = {"path": root.name, "format": "series", "steps": steps, **sizes, "latest": record}
    if options.json:
        terminal.emit_json(record)
    for line in damage:
        terminal.tell("error", terminal.in_flags(printable(line)))
    return outcome.FOUND if damage else outcome.FINE


def _show_steps(name: str, steps: list[StepInfo], unfinished: list[int]) -> None:
    total = terminal.size(sum(step.new_bytes or 0 for step in steps))
    terminal.say(Cell(name, "bold"), f": a series of {terminal.counted(len(steps), 'step')}, {total} on disk")
    metrics = list({metric: None for step in steps for metric in step.metrics})
    rows: list[Row] = [[Cell(_cut(title), "dim", True) for title in ("step", "size", "stored", "new", *metrics)]]
    for step in steps:
        sizes = ["" if one is None else terminal.size(one) for one in (step.nbytes, step.stored_bytes, step.new_bytes)]
        values = [f"{step.metrics[metric]:.6g}" if metric in step.metrics else "" for metric in metrics]
        cells = [Cell(text, right=True) for text in (str(step.step), *sizes, *values)]
        rows.append([*cells, Cell("DAMAGED", "red")] if step.damage else cells)
    terminal.table(rows, indent="  ")
    if unfinished:
        terminal.say(f"  not finished: {', '.join(map(str, unfinished))}")
    terminal.say()


def _record(found: Description) -> dict[str, Any]:
    contents = found.contents
    return {
        "format": found.format,
        "checksums": found.checksums,
        "metadata": found.metadata,
        "elements": sum(tensor.elements for tensor in contents.distinct),
        "nbytes": sum(tensor.nbytes for tensor in contents.distinct),
        "stored_bytes": found.stored_bytes,
        "tensors": contents.tensors,
        "values": contents.values(),
        "largest": [tensor.path for tensor in contents.largest(_LARGEST)],
        "ties": contents.ties(),
        "overlaps": contents.overlaps(),
        "classes": contents.classes(),
        "damage": found.damage,
    }


def _show_totals(name: str, found: Description) -> None:
    tensors = found.contents.distinct
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.nbytes
    stored = "" if found.stored_bytes is None else f" ({terminal.size(found.stored_bytes)} stored)"
    elements = terminal.counted(sum(tensor.elements for tensor in tensors), "element")
    rows = [
        ("format", f"{found.format}, {'with' if found.checksums else 'no'} checksums"),
        ("tensors", f"{len(tensors):,}, with {elements} in {terminal.size(sizes.total())}{stored}"),
        ("dtypes", ", ".join(f"{dtype} {terminal.size(size)}" for dtype, size in sizes.most_common(_MOST_LISTED))),
    ]
    if len(sizes) > _MOST_LISTED:
        rows[-1] = ("dtypes", f"{rows[-1][1]}, and {len(sizes) - _MOST_LISTED} more")
    if devices := sorted({tensor.device for tensor in tensors} - {"cpu"}):
        rows.append(("saved on", _cut(", ".join(devices))))
    terminal.say(Cell(name, "bold"))
    terminal.table(([Cell(label, "dim"), text] for label, text in rows if text), indent="  ")
    terminal.say()


def _show_tree(lines: list[Line]) -> None:
    fancy = terminal.can_show(_EIGHTHS + "".join(_GUIDES))
    guides = _GUIDES if fancy else _ASCII_GUIDES
    total = sum(line.nbytes or 0 for line in lines if len(line.last) == len(lines[0].last))
    rows: list[Row] = []
    for line in lines:
        levels = line.last[len(lines[0].last) :]  # the top level needs no guide
        lead = "".join(guides[last] for last in levels[:-1]) + (guides[2 + levels[-1]] if levels else "")
        repeats = f" {'×' if fancy else 'x'}{line.repeats:,}" if line.repeats > 1 else ""  # noqa: RUF001
        label = _cut(line.label) or ("(root)" if not line.last else "''")
        row = [Cell(f"{lead}{label}{repeats}"), Cell(_cut(line.text), "cyan" if line.is_tensor else "")]
        if line.nbytes is not None:
            row += [Cell(terminal.size(line.nbytes), right=True), Cell(_bar(line.nbytes, total, fancy), "green")]
        rows.append(row)
    terminal.table(rows)


def _show_lists(found: Description, most: int | None) -> None:
    contents = found.contents
    largest = contents.largest(_LARGEST) if len(contents.distinct) > 1 else []
    sections: dict[str, list[Row]] = {
        "Largest": [
            [
                _cut(one.path),
                Cell(f"{one.dtype} {list(one.shape)}", "cyan"),
                Cell(terminal.size(one.nbytes), right=True),
                "" if one.stored_bytes is None else f"({terminal.size(one.stored_bytes)} stored)",
            ]
            for one in largest
        ],
        "Tied": [[_group(group, " = ", most)] for group in contents.ties()],
        "Views that share memory": [[_group(group, ", ", most)] for group in contents.overlaps()],
        "Metadata": [[_cut(key), _cut(value) if most else value] for key, value in found.metadata.items()],
    }
    for title, rows in sections.items():
        if rows:
            more = [[f"... and {len(rows) - most:,} more"]] if most and len(rows) > most else []
            terminal.say()
            terminal.say(Cell(title, "bold"))
            terminal.table([*rows[:most], *more], indent="  ")
    if classes := contents.classes():
        terminal.say()
        terminal.say(Cell("Classes and functions", "bold"), " that load as Opaque unless you trust and allow them")
        terminal.table([["allow=["], *([f"    {name!r},"] for name in classes), ["]"]], indent="  ")


def _group(names: list[str], separator: str, most: int | None) -> str:
    more = f", and {len(names) - most:,} more" if most and len(names) > most else ""
    return separator.join(map(_cut, names[:most])) + more


def _bar(part: int, total: int, fancy: bool) -> str:
    eighths = round(8 * _BAR_CELLS * part / (total or 1))
    return _EIGHTHS[-1] * (eighths // 8) + _EIGHTHS[eighths % 8].strip() if fancy else "#" * round(eighths / 8)


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"
