"""Trains distilgpt2, saves the whole run in one call, and resumes it bit for bit in a new process."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tensorkeep as tk

MODEL = "distilbert/distilgpt2"
STEPS = 3  # before the save, and again after it
TEXT = b"People will trust a checkpoint with weeks of training, so it has to be exact, checked and quick. " * 8


def fresh_run(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2 * STEPS)
    config = model.config.to_dict()
    return {"model": model, "opt": optimizer, "scheduler": scheduler, "rng": tk.RNG(), "config": config, "step": 0}


def train(run):
    """Dropout and the choice of batches both draw on the global generator."""
    losses = []
    run["model"].train()
    for _ in range(STEPS):
        starts = torch.randint(len(TEXT) - 32, (2,))
        batch = torch.tensor([list(TEXT[start : start + 32]) for start in starts])
        logits = run["model"](batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        run["opt"].step()
        run["opt"].zero_grad()
        run["scheduler"].step()
        run["step"] += 1
        losses.append(loss.item())
    weights = hashlib.sha256()
    for tensor in run["model"].state_dict().values():
        weights.update(tensor.numpy())
    return {"step": run["step"], "losses": losses, "weights": weights.hexdigest()[:16]}


def pretrained(name):
    try:
        return transformers.GPT2LMHeadModel.from_pretrained(name)
    except OSError:
        print(f"{name} could not be downloaded, so this builds its architecture from its config, with random weights.")
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))


def seconds(function, *args):
    np.ones(2 << 30, np.uint8)  # a virtual machine gives idle memory away, and is slow to get it back
    start = time.perf_counter()
    kept = function(*args)  # freeing it is not part of the work
    elapsed = time.perf_counter() - start
    del kept
    return elapsed


def torch_save(run, path):
    """With the sync that tk.save does by itself."""
    with open(path, "wb") as file:
        torch.save({key: part.state_dict() if hasattr(part, "state_dict") else part for key, part in run.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def in_new_process(task, path):
    command = [sys.executable, __file__, "--task", task, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def resume(path):
    config = transformers.GPT2Config.from_dict(tk.load(path, subtree="config"))
    return train(tk.restore(fresh_run(transformers.GPT2LMHeadModel(config)), path))


def time_load(load, path):
    for _ in range(2):  # both libraries find their file in the page cache
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass
    return seconds(load, path)


def tk_load(path):
    return time_load(tk.load, path)


def torch_load(path):
    return time_load(lambda file: torch.load(file, weights_only=False), path)


def main(name):
    torch.manual_seed(0)
    run = fresh_run(pretrained(name))
    print(f"Trained:       {train(run)}")
    with tempfile.TemporaryDirectory(dir=".", prefix="demo-") as folder:
        ours, theirs = Path(folder, "run.tk"), Path(folder, "run.pt")
        saves = seconds(tk.save, run, ours), seconds(torch_save, run, theirs)
        print(f"Saved model, optimizer, scheduler, RNG and config: {ours.stat().st_size / 1e6:.0f} MB")
        uninterrupted, resumed = train(run), in_new_process("resume", ours)
        print(f"Uninterrupted: {uninterrupted}\nResumed:       {resumed}")
        if resumed != uninterrupted:
            sys.exit("The resumed run differs.")
        print("The new process matches bit for bit.\n")
        loads = in_new_process("tk_load", ours), in_new_process("torch_load", theirs)
    print(f"{'Seconds, one run each':<24}{'tensorkeep':>12}{'torch':>12}")
    for label, (one, other) in (("save, synced", saves), ("load, warm cache", loads)):
        print(f"{label:<24}{one:>12.2f}{other:>12.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model's name or folder")
    parser.add_argument("--task", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.task:
        task, path = options.task
        print(json.dumps({"resume": resume, "tk_load": tk_load, "torch_load": torch_load}[task](path)))
    else:
        main(options.model)
