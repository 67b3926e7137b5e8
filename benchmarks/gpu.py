"""Saves from a CUDA device and loads to it, both ways and beside the peers, and times the pause of an async save."""

from collections import defaultdict

import machine
import race
import safetensors.torch
import tables
import tensorizer
import torch
from contenders import CORES, tensorizer_save
from race import synced
from weights import size_of, transformer

import tensorkeep as tk

PINNED, PLAIN, BARE = "tensorkeep, pinned", "tensorkeep, plain", "bare pinned copy"


def contenders(device):
    def tensorizer_load(path):
        with tensorizer.TensorDeserializer(path, device=device, num_readers=min(CORES, 8)) as file:
            return dict(file)

    return {
        PINNED: (lambda s, p: tk.save(s, p, pinned=True), lambda p: tk.load(p, device=device, pinned=True)),
        PLAIN: (tk.save, lambda path: tk.load(path, device=device)),
        "torch.save": (synced(torch.save), lambda path: torch.load(path, device)),
        "safetensors": (synced(safetensors.torch.save_file), lambda path: safetensors.torch.load_file(path, device)),
        "tensorizer": (synced(tensorizer_save), tensorizer_load),
    }


def main():
    parser = race.parser(__doc__)
    parser.add_argument("--device", default="cuda:0", help="'cpu' only tries the script")
    options = parser.parse_args()
    device, results = options.device, defaultdict(list)
    state = {name: tensor.to(device) for name, tensor in transformer(options.gigabytes).items()}
    backend, calls = torch.get_device_module(torch.device(device)), contenders(device)
    mirror = [torch.empty_like(one, device="cpu", pin_memory=device != "cpu") for one in state.values()]

    def timed(key, function, *args):
        result, seconds, _ = machine.timed(lambda: (function(*args), backend.synchronize())[0], size_of(state))
        results[key].append(seconds)
        return result

    def bare_copy():
        for copy, tensor in zip(mirror, state.values(), strict=True):
            copy.copy_(tensor, non_blocking=True)

    with race.scratch(options) as folder:
        path = folder / "checkpoint"
        runs = {
            name: tk.Series(folder / name, keep_last=1, reuse=False, pinned=name == PINNED) for name in (PINNED, PLAIN)
        }
        for run in runs.values():
            run.save_async(0, state).result()  # which makes the snapshot's memory
        for step, name in enumerate(race.turns([*calls, BARE], options.rounds), 1):
            if name == BARE:
                timed((name, "pause"), bare_copy)
                continue
            timed((name, "save"), calls[name][0], state, path)
            for column in (race.WARM,) if machine.is_in_memory(folder) else (race.COLD, race.WARM):
                machine.prepare(path, warm=column == race.WARM)
                found = timed((name, column), calls[name][1], path)
                assert all(torch.equal(found.pop(key), tensor) for key, tensor in state.items())
            race.remove(path)
            if name in runs:
                timed((name, "pause"), runs[name].save_async, step, state).result()
        for run in runs.values():
            run.close()
    print(f"{size_of(state) / 1e9:.2f} GB on {device}; {machine.describe()}, torch {torch.__version__}\n")
    tables.seconds_table(results, [*calls, BARE])
    tables.ratio_row(results, f"best other / {PINNED}", {*calls, BARE} - {PINNED, PLAIN}, PINNED)


if __name__ == "__main__":
    main()
