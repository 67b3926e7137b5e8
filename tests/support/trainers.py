"""A real Trainer on a tiny model, whose every step depends on dropout, the shuffle, Adam and the schedule."""

import os
import signal

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from tensorkeep.integrations.transformers import TensorkeepMixin

STEPS = 6
_TOKENS = torch.randint(0, 32, (20, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in _TOKENS]


class Kept(TensorkeepMixin, Trainer):
    pass


def tiny_gpt2(**config):
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**{**sizes, **config}, bos_token_id=0, eos_token_id=0))


def trainer(folder, kind=Kept, *, make=tiny_gpt2, seed=0, metrics=None, **options):
    """Another `seed` gives other initial weights, so that only a real resume reaches the same end."""
    set_seed(seed)
    defaults = {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    args = TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **{**defaults, **options})
    return kind(model=make(), args=args, train_dataset=DATA, eval_dataset=DATA[:2], compute_metrics=metrics)


def bits(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


class Killed(Kept):
    """Dies in the save of step 4, with the weights and the optimizer written and the rest not."""

    def _save_rng_state(self, output_dir):
        if self.state.global_step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_rng_state(output_dir)
