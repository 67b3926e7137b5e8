"""The options that several subcommands have."""

import argparse

from tensorkeep import foreign
from tensorkeep.locations import Place


def shown(location: str) -> str:
    """An argument as it may be printed: a URL can hold a secret."""
    return Place(location, "read").name


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--subtree", metavar="PATH", help="take only the part at this path, such as model")
    parser.add_argument(
        "--only", metavar="GLOB", action="append", help="take only the paths that match; may be given several times"
    )


def add_format(parser: argparse.ArgumentParser) -> None:
    choices = ("tensorkeep", *foreign.FORMATS)
    parser.add_argument(
        "--format", choices=choices, metavar="NAME", help="read it as this format, whatever its content"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
