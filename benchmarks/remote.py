"""Saves to and loads from MinIO on loopback beside the peers, plain and with a delay on each request."""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import latency
import machine
import runai_model_streamer as runai
import s3fs
import tensorizer
import torch
from contenders import CORES, OURS, tensorizer_save
from runai_model_streamer.s3_utils.s3_utils import S3Credentials
from speed import fingerprint, size_of, timed, transformer

import tensorkeep as tk

from support import servers

BUCKET = "benchmark"
TORCH, RUNAI, TENSORIZER = "torch.save through s3fs", "Run:ai model streamer", "tensorizer"


def torch_save(state, endpoint):
    with s3fs.S3FileSystem(endpoint_url=endpoint).open(f"{BUCKET}/torch", "wb") as file:
        torch.save(state, file)


def torch_load(endpoint):
    with s3fs.S3FileSystem(endpoint_url=endpoint).open(f"{BUCKET}/torch") as file:
        return torch.load(file)


def runai_load(endpoint):
    """Of our own file, which is a safetensors file too."""
    with runai.SafetensorsStreamer() as streamer:
        streamer.stream_file(f"s3://{BUCKET}/ours", S3Credentials(servers.KEY, servers.SECRET, endpoint=endpoint))
        return dict(streamer.get_tensors())


def tensorizer_load(url):
    with tensorizer.TensorDeserializer(url, device="cpu", num_readers=max(4, CORES)) as file:
        return dict(file)


SAVES = {
    OURS: lambda state, endpoint: tk.save(state, f"s3://{BUCKET}/ours", storage_options={"endpoint": endpoint}),
    TORCH: torch_save,
}
LOADS = {
    OURS: lambda endpoint: tk.load(f"s3://{BUCKET}/ours", storage_options={"endpoint": endpoint}),
    TORCH: torch_load,
    RUNAI: runai_load,
    TENSORIZER: tensorizer_load,
}


def load_here(name, endpoint, payload):
    """One load, in a process that has done none: a second would reuse the allocator's memory."""
    os.environ.update(servers.variables(endpoint), RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    if name == TENSORIZER:  # it reads S3 by a signed URL
        endpoint = servers.boto(endpoint).generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": name})
    state, seconds, peak = timed(partial(LOADS[name], endpoint), payload)
    return fingerprint(state), seconds, peak - payload


def one_round(state, endpoints, shuffled, results):
    payload, expected = size_of(state), fingerprint(state)
    for link, endpoint in endpoints.items():
        for name in shuffled(SAVES):
            os.sync()  # so that nobody pays for the writes of another
            results[name, f"save{link}"].append(timed(partial(SAVES[name], state, endpoint), payload)[1:])
        os.sync()
        for name in shuffled(LOADS):
            with ProcessPoolExecutor(1) as fresh:
                found, *figures = fresh.submit(load_here, name, endpoint, payload).result()
            assert found == expected, f"{name} loaded other values"
            results[name, f"load{link}"].append(figures)


def report(results):
    columns = list(dict.fromkeys(column for _, column in results))

    def row(label, cell):
        print(f"| {label} | {' | '.join(map(cell, columns))} |")

    def runs(name, column):
        return [seconds for seconds, _ in results.get((name, column), ())]

    def seconds(name, column):
        found = runs(name, column)
        return f"{statistics.median(found):.2f} ({min(found):.2f}-{max(found):.2f})" if found else ""

    def ratio(name, column):
        found = runs(name, column)
        return f"**{statistics.median(found) / statistics.median(runs(OURS, column)):.2f}**" if found else ""

    row("Seconds: median (range)", str)
    row("---", lambda column: "---")
    for name in LOADS:
        row(name, partial(seconds, name))
    for name in (TORCH, RUNAI, TENSORIZER):
        row(f"**{name} / tensorkeep**", partial(ratio, name))
    row(
        "tensorkeep's memory beyond the state", lambda c: f"{max(peak for _, peak in results[OURS, c]) / 2**20:.0f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--milliseconds", type=int, default=20, help="added to each request")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="for the server's data: four times the size")
    options = parser.parse_args()
    for name in filter(servers.is_cloud_variable, list(os.environ)):
        del os.environ[name]
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch.distributed.checkpoint", "tensorizer", "s3fs", "obstore"])
    state, results = transformer(options.gigabytes), defaultdict(list)
    print(f"{size_of(state) / 1e9:.2f} GB in {len(state)} tensors; {machine.describe()}, torch {torch.__version__}\n")
    with servers.minio(options.folder) as plain:
        os.environ.update(servers.variables(plain))
        boto = servers.boto(plain)
        boto.create_bucket(Bucket=BUCKET)
        with tempfile.TemporaryDirectory(dir=options.folder, prefix="benchmark-") as folder:
            tensorizer_save(state, path := f"{folder}/file")
            boto.upload_file(path, BUCKET, TENSORIZER)
        with latency.delayed(plain, options.milliseconds / 1000) as far:
            for number in range(options.rounds):
                print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
                order = random.Random(number)
                endpoints = {"": plain, f", +{options.milliseconds} ms": far}
                one_round(state, endpoints, lambda names, order=order: order.sample([*names], len(names)), results)
    report(results)


if __name__ == "__main__":
    main()
