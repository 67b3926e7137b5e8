"""The states that are timed."""

import torch
import xxhash

WIDTH, VOCABULARY = 1280, 50257
SMALLEST_MODEL = 0.3  # GB, which its embedding alone nearly takes


def transformer(gigabytes):
    """GPT-2's layers in fp32, as many as make up the size. For a smaller size than any, one matrix."""
    torch.manual_seed(0)
    if gigabytes < SMALLEST_MODEL:
        return {"wte.weight": torch.randn(8 + 8 * int(gigabytes * 1e9 / (32 * WIDTH)), WIDTH)}
    layer = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.out": (WIDTH, WIDTH)}
    layer.update({"mlp.up": (4 * WIDTH, WIDTH), "mlp.down": (WIDTH, 4 * WIDTH)})
    state = {"wte.weight": torch.randn(VOCABULARY, WIDTH), "wpe.weight": torch.randn(1024, WIDTH)}
    noise = state["wte.weight"].flatten()  # drawing each anew would take longer than the benchmark
    for number in range(round((gigabytes * 1e9 - size_of(state)) / (12 * WIDTH * WIDTH * 4))):
        for name, shape in layer.items():
            start = 1000 * len(state)
            state[f"h.{number}.{name}.weight"] = noise[start : start + torch.Size(shape).numel()].view(shape).clone()
            state[f"h.{number}.{name}.bias"] = torch.randn(shape[0])
    return state


def small_tensors(count):
    """Of 4 KB each."""
    torch.manual_seed(0)
    return {f"layers.{n // 10}.part{n % 10}.weight": row.clone() for n, row in enumerate(torch.randn(count, 1024))}


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def fingerprint(state):
    flat = {name: tensor.detach().flatten().view(torch.uint8) for name, tensor in state.items()}
    return {name: xxhash.xxh3_64_hexdigest(data.numpy()) for name, data in flat.items()}
