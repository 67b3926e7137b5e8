"""Published models, built on the meta device and exported from their published weights. Each export is slow."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

from tensorkeep.integrations.onnx import export

from support.onnx_models import run


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_language_model_gives_torchs_logits_at_other_sizes(tmp_path, name):
    # onnxruntime has few bfloat16 kernels for the CPU, so SmolLM2's weights are widened on the way.
    real = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, use_cache=False), dtype=torch.float32)
    export(
        model.eval(),
        (torch.tensor([[1, 2, 3], [4, 5, 6]]),),
        f := tmp_path / "model.onnx",
        weights=hf_hub_download(name, "model.safetensors"),
        buffers={key: buffer for key, buffer in real.named_buffers() if key.endswith("inv_freq")},
        dtype="float32",
        dynamic_shapes=({0: "batch", 1: "length"},),
    )
    tokens = torch.randint(0, 40_000, (3, 11), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        np.testing.assert_allclose(run(f, tokens), real(tokens).logits.numpy(), rtol=1e-3, atol=2e-3)
    (data,) = tmp_path.glob("*.data")
    assert 0.99 < data.stat().st_size / sum(parameter.nbytes for parameter in real.parameters()) < 1.02
