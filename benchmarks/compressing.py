"""Compresses real weights and real AdamW moments beside ZipNN and plain zstd. On tmpfs, only the processor counts."""

import json
from pydoc_data.topics import topics

import machine
import race
import safetensors.torch
import tables
import torch
import weights
import zipnn
import zstandard
from contenders import CORES, OURS
from race import Contender, synced

import tensorkeep as tk

PLAIN = f"{OURS}, uncompressed"


def zipnn_for(dtype):
    return zipnn.ZipNN(input_format="torch", bytearray_dtype=str(dtype).removeprefix("torch."), threads=CORES)


def write_parts(parts, path):
    """The least that a container could do: each part as it comes, and an index at the end."""
    with open(path, "wb") as file:
        index = json.dumps([(name, details, file.write(data)) for name, details, data in parts]).encode()
        file.write(index + len(index).to_bytes(8, "little"))


def read_parts(path):
    with open(path, "rb") as file:
        file.seek(-8, 2)
        length = int.from_bytes(file.read(), "little")
        file.seek(-8 - length, 2)
        index = json.loads(file.read(length))
        file.seek(0)
        for name, details, size in index:
            yield name, details, file.read(size)


def zipnn_save(state, path):
    write_parts(((name, str(one.dtype), zipnn_for(one.dtype).compress(one)) for name, one in state.items()), path)


def zipnn_load(path):
    return {name: zipnn_for(dtype).decompress(data) for name, dtype, data in read_parts(path)}


def zstd_save(state, path):
    compress = zstandard.ZstdCompressor(level=1, threads=CORES).compress
    flat = ((name, one, one.flatten().view(torch.uint8).numpy()) for name, one in state.items())
    write_parts(((name, (str(one.dtype), one.shape), compress(data)) for name, one, data in flat), path)


def zstd_load(path):
    state = {}
    for name, (dtype, shape), data in read_parts(path):
        state[name] = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))
        zstandard.ZstdDecompressor().stream_reader(data).readinto(state[name].flatten().view(torch.uint8).numpy())
    return state


CONTENDERS = {
    OURS: Contender(lambda state, path: tk.save(state, path, compress=True), tk.load),
    "ZipNN": Contender(synced(zipnn_save), zipnn_load, spoils=True),
    "zstd -1": Contender(synced(zstd_save), zstd_load),
    PLAIN: Contender(tk.save, tk.load),
}


def pretrained(name):
    from huggingface_hub import hf_hub_download

    stored = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    return {key: tensor.clone() for key, tensor in stored.items() if not key.endswith("attn.bias")}  # which is a mask


def moments(name, steps=10):
    """After some steps on the text of Python's own manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = topics["types"]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in tokens.split(64, 1)[:steps]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    slots = {key: optimizer.state[parameter] for key, parameter in model.named_parameters()}
    return {f"{key}.{kind}": slot[kind] for key, slot in slots.items() for kind in ("exp_avg", "exp_avg_sq")}


STATES = {
    "SmolLM2-135M, bf16": lambda: pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2, fp32": lambda: pretrained("distilbert/distilgpt2"),
    "its AdamW moments": lambda: moments("distilbert/distilgpt2"),
}


def main():
    options = race.parser(__doc__).parse_args()
    contest, rows = race.Race(CONTENDERS), []
    for label, make in STATES.items():
        contest.run(state := make(), options)
        size, middle = weights.size_of(state), tables.medians(contest.seconds)
        for name in CONTENDERS:
            rates = (f"{size / middle[name, column] / 1e9:.2f}" for column in ("save", race.WARM))
            peak = max(max(contest.peaks[name, column]) for column in ("save", race.WARM)) / 2**20
            rows.append((label, [name, f"{contest.sizes[name] / size:.3f}", *rates, f"{peak:.0f}"]))
    print(f"{machine.describe()}, torch {torch.__version__}\n")
    tables.heading("State", ["", "Size after / before", "Save, GB/s", "Warm load, GB/s", "Extra MiB"])
    for label, cells in rows:
        tables.row(label, cells)


if __name__ == "__main__":
    main()
