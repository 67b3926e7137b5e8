"""Small models with what makes an export go wrong, and a way to run the result."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

IMAGE = torch.linspace(-1, 1, 2 * 3 * 6 * 6).reshape(2, 3, 6, 6)
TOKENS = torch.tensor([[1, 5, 2], [7, 0, 3]])


def conv():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8)).eval()


class Tangled(nn.Module):
    """Ties, a module under two names, one that is unused, and each kind of tensor that a state dict leaves out."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 16), nn.Linear(16, 500, bias=False)
        self.head.weight = self.embed.weight
        self.first = self.again = nn.Linear(16, 16)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("frequencies", torch.arange(16.0), persistent=False)
        self.shift = torch.linspace(0, 1, 16)
        self.eval()

    def forward(self, tokens):
        # Neither of these names a device, and so both are on the CPU wherever the model is.
        constants = torch.arange(16) * torch.tensor([0.5] * 16)
        return self.head(self.again(self.first(self.embed(tokens) * self.frequencies + self.shift + constants)))

    def extras(self):
        return {"frequencies": self.frequencies, "shift": self.shift}


def trained(make, seed=0):
    """With no weight at its initial value, where a folded or forgotten one would not show."""
    model, generator = make(), torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator) - (-0.5 if "running_var" in name else 0.5))
    return model


def on_meta(make):
    with torch.device("meta"):
        return make()


def run(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)})[0]


def assert_same(path, model, *inputs, tolerance=1e-4):
    with torch.no_grad():
        np.testing.assert_allclose(run(path, *inputs), model(*inputs).numpy(), rtol=tolerance, atol=tolerance)
