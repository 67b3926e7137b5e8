"""Times torch.save and torch.load under the patch against tk.save and tk.load, interleaved."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import machine
import torch
from speed import COLUMNS, fingerprint, size_of, timed, transformer

import tensorkeep as tk
from tensorkeep.integrations.torch import patch

PLAIN, PATCHED = "tk.save, tk.load", "under the patch"


def verb(contender, name):
    return getattr(tk if contender == PLAIN else torch, name)


def load_here(contender, path, column, payload):
    """One load, in a process that has done none: a second would reuse the allocator's memory."""
    (machine.cache if column == "warm load" else machine.evict)(path)
    state, seconds, _ = timed(lambda: verb(contender, "load")(path), payload)
    print(json.dumps({"seconds": seconds, "fingerprint": fingerprint(state)}))


def one_turn(contender, state, path, results):
    payload = size_of(state)
    results[contender, "save"].append(timed(lambda: verb(contender, "save")(state, path), payload)[1])
    for column in COLUMNS[1:]:
        command = [sys.executable, __file__, "--load", contender, path, column, str(payload)]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        assert found["fingerprint"] == fingerprint(state), f"{contender} loaded other values"
        results[contender, column].append(found["seconds"])
    path.unlink()
    machine.sync(path.parent)


def report(results):
    medians = {key: statistics.median(runs) for key, runs in results.items()}
    rows = {"Seconds: median (range)": COLUMNS, "---": ["---"] * len(COLUMNS)}
    for contender in (PLAIN, PATCHED):
        keys = [(contender, column) for column in COLUMNS]
        rows[contender] = [f"{medians[key]:.3f} ({min(results[key]):.3f}-{max(results[key]):.3f})" for key in keys]
    rows["**patched / plain**"] = [f"**{medians[PATCHED, column] / medians[PLAIN, column]:.2f}**" for column in COLUMNS]
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--load", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        contender, path, column, payload = options.load
        load_here(contender, Path(path), column, int(payload))
        return
    state, results = transformer(options.gigabytes), defaultdict(list)
    if len(state) == 2:  # no layer fits, and the embedding alone may be too large
        table = state["wte.weight"]
        state = {"wte.weight": table[: 1 + int(options.gigabytes * 1e9 / table[0].nbytes)].clone()}
    print(f"{size_of(state) / 1e9:.2f} GB in {len(state)} tensors; {machine.describe()}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="benchmark-") as folder:
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for contender in random.Random(number).sample([PLAIN, PATCHED], 2):
                one_turn(contender, state, Path(folder) / "checkpoint", results)
    report(results)


if __name__ == "__main__":
    with patch():
        main()
