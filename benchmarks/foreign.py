"""Loads stock torch and safetensors files beside their own libraries, interleaved, and prints ratios from one run."""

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
import speed
import torch
from contenders import CONTENDERS, OURS

WRITERS = ("torch.save", "safetensors")
SMALLEST_MODEL = 0.3  # GB, which its embedding alone nearly takes. Below that, the state is one tensor.
COLUMNS = ("cold load", "warm load")


def peers(writer):
    """Each of the library's ways to load into memory that the caller owns."""
    return [name for name, contender in CONTENDERS.items() if writer in (name, contender.reads)]


def measure(state, folder, rounds):
    payload, expected, seconds = speed.size_of(state), speed.fingerprint(state), defaultdict(list)
    for writer in WRITERS:
        path = folder / "checkpoint"
        CONTENDERS[writer].save(state, path)
        loads = [(name, column) for name in (OURS, *peers(writer)) for column in COLUMNS]
        for number in range(rounds):
            print(f"{writer}: round {number + 1} of {rounds}", file=sys.stderr)
            for name, column in random.Random(number).sample(loads, len(loads)):
                command = [sys.executable, speed.__file__, "--load", name, path, column, str(payload)]
                found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                assert found["fingerprint"] == expected, f"{name} loaded other values"
                seconds[writer, name, column].append(found["seconds"])
        path.unlink()
    return seconds


def report(seconds):
    medians = {key: statistics.median(runs) for key, runs in seconds.items()}
    print(f"| File | Seconds: median (range) | {' | '.join(COLUMNS)} |\n|{' --- |' * (2 + len(COLUMNS))}")
    for writer in WRITERS:
        for name in (OURS, *peers(writer)):
            keys = [(writer, name, column) for column in COLUMNS]
            cells = (f"{medians[key]:.2f} ({min(seconds[key]):.2f}-{max(seconds[key]):.2f})" for key in keys)
            print(f"| {writer} | {name} | {' | '.join(cells)} |")
        for name in peers(writer):
            ratios = (medians[writer, name, column] / medians[writer, OURS, column] for column in COLUMNS)
            print(f"| {writer} | **{name} / {OURS}** | {' | '.join(f'**{ratio:.2f}**' for ratio in ratios)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    options = parser.parse_args()
    size = options.gigabytes
    state = speed.transformer(size) if size >= SMALLEST_MODEL else {"w": torch.randn(int(size * 1e9 / 4))}
    size = speed.size_of(state) / 1e9
    print(f"{size:.2f} GB in {len(state)} tensors; {machine.describe()}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="benchmark-") as folder:
        report(measure(state, Path(folder), options.rounds))


if __name__ == "__main__":
    main()
