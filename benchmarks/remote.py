"""Saves to and loads from MinIO on loopback beside the peers, plain and with a delay on each request."""

import multiprocessing
import os
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import latency
import machine
import race
import runai_model_streamer as runai
import s3fs
import tables
import tensorizer
import torch
from contenders import CORES, OURS, tensorizer_save
from runai_model_streamer.s3_utils.s3_utils import S3Credentials
from weights import fingerprint, size_of, transformer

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
    state, seconds, peak = machine.timed(LOADS[name], payload, endpoint)
    return fingerprint(state), seconds, peak - payload


def one_round(state, endpoints, shuffled, seconds, peaks):
    def record(key, *figures):
        for results, figure in zip((seconds, peaks), figures, strict=True):
            results[key].append(figure)

    payload, expected = size_of(state), fingerprint(state)
    for link, endpoint in endpoints.items():
        for name in shuffled(SAVES):
            os.sync()  # so that nobody pays for the writes of another
            record((name, f"save{link}"), *machine.timed(SAVES[name], payload, state, endpoint)[1:])
        os.sync()
        for name in shuffled(LOADS):
            with ProcessPoolExecutor(1) as fresh:
                found, *figures = fresh.submit(load_here, name, endpoint, payload).result()
            assert found == expected, f"{name} loaded other values"
            record((name, f"load{link}"), *figures)


def main():
    parser = race.parser(__doc__, rounds=2)
    parser.add_argument("--milliseconds", type=int, default=20, help="added to each request")
    options = parser.parse_args()
    for name in filter(servers.is_cloud_variable, list(os.environ)):
        del os.environ[name]
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch.distributed.checkpoint", "tensorizer", "s3fs", "obstore"])
    state, seconds, peaks = transformer(options.gigabytes), defaultdict(list), defaultdict(list)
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
                one_round(
                    state, endpoints, lambda names, order=order: order.sample([*names], len(names)), seconds, peaks
                )
    tables.seconds_table(seconds, LOADS)
    for name in (TORCH, RUNAI, TENSORIZER):
        tables.ratio_row(seconds, f"{name} / {OURS}", [name], OURS)
    tables.memory_row(peaks, OURS)


if __name__ == "__main__":
    main()
