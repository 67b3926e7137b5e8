"""What an asynchronous save costs training: the pause of the call, and the slowdown until the save is durable."""

import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import machine
import orbax.checkpoint as ocp
import race
import tables
import torch
import torch.distributed.checkpoint as dcp
import weights
from contenders import CORES, OURS
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorkeep as tk

PAUSE, LOST = "pause", "training time lost"
_WAITERS = ThreadPoolExecutor(1)


def starters(folder, run):
    """Each begins the save of a step, and returns a future of its being durable."""
    plain = StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False)
    orbax, stager = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False)), DefaultStager(plain)

    def with_dcp(state, step, **options):
        writer = dcp.FileSystemWriter(folder / "peer", thread_count=CORES)
        return dcp.async_save(state, storage_writer=writer, no_dist=True, **options)

    def with_orbax(state, step):
        orbax.save(folder / "peer", {name: tensor.numpy() for name, tensor in state.items()})
        return _WAITERS.submit(lambda: (orbax.wait_until_finished(), machine.sync(folder / "peer")))

    return {
        OURS: lambda state, step: run.save_async(step, state),
        "DCP": with_dcp,
        "DCP, reusing its staging": lambda state, step: with_dcp(state, step, async_stager=stager),
        "Orbax": with_orbax,
    }


def trainer():
    """A step of a small network, on every core."""
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.randn(256, 512)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def train_until(is_done, step):
    start, steps = time.perf_counter(), 0
    while not is_done():
        step()
        steps += 1
    return steps, time.perf_counter() - start


def main():
    options = race.parser(__doc__).parse_args()
    state, step, results = weights.transformer(options.gigabytes), trainer(), defaultdict(list)
    with race.scratch(options) as folder, tk.Series(folder / "run", keep_last=1) as run:
        starts = starters(folder, run)
        for number, name in enumerate(itertools.chain(starts, race.turns(starts, options.rounds))):
            for tensor in state.values():
                tensor.neg_()  # so that no file can be reused
            steps, alone = train_until(_WAITERS.submit(time.sleep, options.gigabytes / 2).done, step)
            saving, pause, _ = machine.timed(starts[name], weights.size_of(state), state, number)
            beside, seconds = train_until(saving.done, step)
            saving.result()
            if name != OURS:
                race.remove(folder / "peer")
            if number >= len(starts):  # each one's first save makes its memory
                results[name, PAUSE].append(pause)
                results[name, LOST].append(pause + seconds - beside * alone / max(steps, 1))
    print(f"{weights.size_of(state) / 1e9:.2f} GB; {machine.describe()}, torch {torch.__version__}\n")
    tables.seconds_table(results, starts)
    tables.ratio_row(results, f"best DCP / {OURS}", [name for name in starts if "DCP" in name], OURS)
    tables.ratio_row(results, f"Orbax / {OURS}", ["Orbax"], OURS)


if __name__ == "__main__":
    main()
