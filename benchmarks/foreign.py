"""Loads stock torch and safetensors files beside their own libraries, in turns, and prints ratios from one run."""

import machine
import race
import tables
import torch
import weights
from contenders import CONTENDERS, OURS
from race import Contender

import tensorkeep as tk

WRITERS = ("torch.save", "safetensors")


def main():
    options = race.parser(__doc__).parse_args()
    peers = {writer: [name for name, one in CONTENDERS.items() if writer in (name, one.reads)] for writer in WRITERS}
    ours = {writer: f"{OURS}, of a {writer} file" for writer in WRITERS}
    entered = {}
    for writer in WRITERS:
        entered |= {
            ours[writer]: Contender(None, tk.load, writer),
            **{name: CONTENDERS[name] for name in peers[writer]},
        }
    contest = race.Race(entered)
    contest.run(state := weights.transformer(options.gigabytes), options)
    loads = {key: runs for key, runs in contest.seconds.items() if key[1] != "save"}
    print(f"{weights.size_of(state) / 1e9:.2f} GB; {machine.describe()}, torch {torch.__version__}\n")
    tables.seconds_table(loads, entered)
    for writer in WRITERS:
        tables.ratio_row(loads, f"best way of {writer} / {OURS}", peers[writer], ours[writer])


if __name__ == "__main__":
    main()
