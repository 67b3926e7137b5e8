"""All that the command prints passes through here, so that text from a file stays text.

Nothing is parsed as markup. What a terminal would act on, or its encoding lacks, is shown as an escape.
"""

import json
import math
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TextIO, TypeAlias

from tensorkeep.errors import printable

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_WIDEST_COLUMN = 64  # a longer cell pushes its own row along, and no other
# A quoted name is matched first, and so is left as it is.
_KEYWORD = re.compile(
    r"""(?<!\w)('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
    r"|(?<![\w/.-])(subtree|only|rename|dtype|max_file_size|tensors_only|format)=(\[\.\.\.\]|(?=[\s'\",.]))"
    r"|\btensorkeep\.verify\b|^max_file_size(?= must)"
)


class Cell(NamedTuple):
    text: str
    style: str = ""
    right: bool = False


Row: TypeAlias = Sequence[Cell | str]


def shows_progress() -> bool:
    return _is_terminal(sys.stderr)


def can_show(text: str) -> bool:
    return _safe(text, sys.stdout) == text


def say(*cells: Cell | str) -> None:
    table([cells], gap="")


def table(rows: Iterable[Row], *, indent: str = "", gap: str = "  ") -> None:
    """Print rows in columns. A row that ends early does not widen its last column."""
    out = sys.stdout
    coloured = _is_terminal(out) and not os.environ.get("NO_COLOR")
    cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    cells = [[Cell(_safe(text, out), style, right) for text, style, right in row] for row in cells]
    widths: dict[int, int] = {}
    for row in cells:
        for column, cell in enumerate(row):
            if (cell.right or column < len(row) - 1) and (length := _length(cell.text)) <= _WIDEST_COLUMN:
                widths[column] = max(widths.get(column, 0), length)
    lines = []
    for row in cells:
        parts = []
        for column, (text, style, right) in enumerate(row):
            padding = " " * (widths.get(column, 0) - _length(text))
            styled = f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if coloured and style and text else text
            if text or padding:
                parts.append(padding + styled if right else styled + padding)
        lines.append((indent + gap.join(parts)).rstrip())
    print("".join(f"{line}\n" for line in lines), end="", flush=True)


def tell(kind: str, message: str) -> None:
    """An error, a warning or a note, which go to stderr."""
    if sys.stderr:
        lines = (_safe(line, sys.stderr) for line in message.split("\n"))
        print(f"tensorkeep: {kind}: " + "\n".join(lines), file=sys.stderr, flush=True)


def emit_json(data: Any) -> None:
    """In ASCII, and valid for any parser: a float that JSON lacks is the string "nan", "inf" or "-inf"."""
    print(json.dumps(_plain(data), allow_nan=False), flush=True)


def in_flags(message: str) -> str:
    """The library's messages name its keywords, and here they are options."""

    def flag(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[1] or ("--max-file-size" if match[0] == "max_file_size" else "'tensorkeep verify'")
        return f"--{match[2].replace('_', '-')}" + (" " if message[match.end() : match.end() + 1] in ("'", '"') else "")

    return _KEYWORD.sub(flag, message)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.1f} {_UNITS[power]}" if power else f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _plain(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return _plain(data._asdict()) if hasattr(data, "_asdict") else [_plain(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _safe(text: str, stream: TextIO | None) -> str:
    if not text.isprintable():
        text = printable(text)
    if text.isascii():
        return text
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _length(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
