"""Runs a fuzzer's cases, each fixed by its seed and number, and gives the fuzzer a command line."""

import argparse
import collections
import faulthandler
import pathlib
import random
import sys
import traceback

HANG_SECONDS = 60


def run(attempt, cases, seed, first, on_finding):
    """`attempt` is given a generator, and returns its outcome and whether it cost too much."""
    outcomes = collections.Counter()
    for number in range(first, first + cases):
        if on_finding:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)  # a hang shows where it is
        try:
            outcome, costly = attempt(random.Random(f"{seed}/{number}"))
            # A second try tells the file's own cost from that of an import.
            assert not (costly and attempt(random.Random(f"{seed}/{number}"))[1]), "too slow or too large"
            outcomes[outcome] += 1
        except Exception as error:
            if on_finding is None:
                raise AssertionError(f"case {number}") from error
            outcomes["findings"] += 1
            on_finding(number, error)
    return outcomes


def main(fuzz, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    options = parser.parse_args()

    def note(number, error):
        where = traceback.extract_tb(error.__traceback__)[-1]
        print(f"case {number}: {pathlib.Path(where.filename).name}:{where.lineno}: {error!r:.200}", flush=True)

    outcomes = fuzz(options.cases, options.seed, options.first, note)
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))
    sys.exit(bool(outcomes["findings"]))
