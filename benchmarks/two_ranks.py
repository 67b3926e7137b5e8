"""Two ranks save DTensors that are cut by rows, and restore them cut by columns, beside stock DCP."""

import os
from collections import defaultdict

import machine
import race
import tables
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import weights
from race import OURS
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorkeep as tk

RANKS = 2
CONTENDERS = {
    OURS: (
        lambda s, path: tk.save(s, path, group=dist.group.WORLD),
        lambda s, path: tk.restore(s, path, group=dist.group.WORLD),
    ),
    "DCP": (lambda s, path: dcp.save(s, checkpoint_id=path), lambda s, path: dcp.load(s, checkpoint_id=path)),
}


def on_rank(rank, options, folder):
    def cut(axis):
        return {
            n: distribute_tensor(one.clone(), mesh, [Shard(axis % one.ndim)], src_data_rank=None)
            for n, one in whole.items()
        }

    def timed(key, function, *args):
        machine.touch_memory(payload)
        dist.barrier()
        results[key].append(machine.timed(lambda: (function(*args), dist.barrier()), 0)[1])

    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS))  # the second as torchrun sets it
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    mesh, whole, results = init_device_mesh("cpu", (RANKS,)), weights.transformer(options.gigabytes), defaultdict(list)
    state, target, payload, path = cut(0), cut(1), weights.size_of(whole), folder / "checkpoint"
    expected = weights.fingerprint({name: tensor.to_local() for name, tensor in target.items()})
    whole.clear()
    for name in race.turns(CONTENDERS, options.rounds):
        timed((name, "save"), CONTENDERS[name][0], state, path)
        for column in (race.COLD, race.WARM):
            for tensor in target.values():
                tensor.zero_()
            if not rank:
                machine.prepare(path, warm=column == race.WARM)
            timed((name, f"resharded {column}"), CONTENDERS[name][1], target, path)
            assert weights.fingerprint({key: one.to_local() for key, one in target.items()}) == expected
        if not rank:
            race.remove(path)
    if not rank:
        print(f"{payload / 1e9:.2f} GB on {RANKS} ranks; {machine.describe()}, torch {torch.__version__}\n")
        tables.seconds_table(results, CONTENDERS)
        tables.ratio_row(results, f"DCP / {OURS}", ["DCP"], OURS)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    given = race.parser(__doc__).parse_args()
    with race.scratch(given) as scratch:
        torch.multiprocessing.start_processes(on_rank, (given, scratch), RANKS, start_method="fork")
