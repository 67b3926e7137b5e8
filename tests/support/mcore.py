"""megatron-core on CPU ranks, and a small GPT."""

import torch
import torch.distributed as dist


def start(tensor_parallel=1):
    """Up to 0.16, its checkpointing asks for CUDA whether or not it uses any."""
    from megatron.core import parallel_state

    torch.cuda.synchronize = lambda *args: None
    torch.cuda.current_device = lambda: "cpu"
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_parallel)


def gpt(seed, tensor_parallel):
    """Its weights depend on the seed alone, and not on how they are cut."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    start(tensor_parallel)
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_parallel,
    )
    return GPTModel(config, get_gpt_layer_local_spec(), 32, 8, share_embeddings_and_output_weights=True)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.named_parameters()}


def folder(path):
    path.mkdir(exist_ok=True)
    dist.barrier()
    return str(path)
