import os

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.integrations.onnx import attach

from support.onnx_models import IMAGE, TOKENS, Tangled, assert_same, conv, on_meta, trained


@pytest.fixture(scope="module")
def program():
    return torch.onnx.export(on_meta(conv), (IMAGE.to("meta"),), optimize=False, verbose=False)


@pytest.fixture(scope="module")
def real():
    return trained(conv)


@pytest.fixture
def f(tmp_path):
    return tmp_path / "model.onnx"


def test_a_program_takes_weights_and_is_left_as_it_was(program, real, path, f):
    tk.save(real, path, max_file_size="8 KiB")
    for graph in (program, program.model, program.exported_program):
        attach(graph, path, f)
        assert_same(f, real, IMAGE)
    assert all(value.const_value.raw.is_meta for value in program.model.graph.initializers.values())


@pytest.mark.parametrize("as_inputs", [False, True])
def test_a_file_without_weights_takes_them_in_place_and_again(program, real, f, as_inputs):
    program.save(f, include_initializers=False, keep_initializers_as_inputs=as_inputs)
    wrong = {**real.state_dict(), "4.weight": torch.zeros(9, 256)}
    with pytest.raises(tk.MismatchError, match=r"'4\.weight' is float32 \(9, 256\)|wrong shape or dtype"):
        attach(f, wrong, f)
    with pytest.raises(tk.MismatchError, match=r"'0\.weight' is float64|wrong shape or dtype"):
        attach(f, {**real.state_dict(), "0.weight": real[0].weight.double()}, f)
    attach(onnx.load(f), real.state_dict(), f)
    assert_same(f, real, IMAGE)
    other = trained(conv, seed=1)
    attach(f, other.state_dict(), f)
    assert_same(f, other, IMAGE)
    assert len(os.listdir(f.parent)) == 2


def test_a_program_knows_its_ties_and_keeps_its_constants(f):
    real = trained(Tangled)
    program = torch.onnx.export(Tangled(), (TOKENS,), optimize=False, verbose=False)
    attach(program, {k: v for k, v in real.state_dict().items() if not k.startswith(("head", "again"))}, f)
    assert_same(f, real, TOKENS)
    program.save(stock := f.with_name("stock.onnx"), external_data=True)
    attach(stock, real.state_dict(), f)
    assert_same(f, real, TOKENS)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return (x.sin() * self.gate).cos()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)),
        lambda: nn.Linear(6, 6),
        lambda: nn.Sequential(nn.LayerNorm(6), nn.LayerNorm(6)),
        Gated,
    ],
    ids=["folded batch norm", "folded transpose", "merged equal weights", "dropped factor of 1"],
)
def test_an_optimized_graph_is_refused_in_every_form(tmp_path, f, make):
    program = torch.onnx.export(make().eval(), (IMAGE,), optimize=True, verbose=False)
    program.save(full := tmp_path / "full.onnx")
    program.save(bare := tmp_path / "bare.onnx", include_initializers=False)
    program.save(inputs := tmp_path / "inputs.onnx", include_initializers=False, keep_initializers_as_inputs=True)
    for graph in (program, program.model, full, bare, inputs):
        with pytest.raises(tk.MismatchError, match=r"has been optimized.*optimize=False"):
            attach(graph, trained(make).state_dict(), f)
    assert not f.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_another_exporters_graph_takes_weights_for_its_inputs_only(real, tmp_path, f):
    graph = tmp_path / "legacy.onnx"
    torch.onnx.export(trained(conv, 1), (IMAGE,), graph, dynamo=False, export_params=False, do_constant_folding=False)
    attach(graph, real.state_dict(), f)
    assert_same(f, real, IMAGE)
    with pytest.raises(tk.MismatchError, match="none of its inputs"):
        attach(graph, {"other": torch.zeros(1)}, f)
    torch.onnx.export(conv(), (IMAGE,), graph, dynamo=False)
    with pytest.raises(tk.MismatchError, match=r"'4\.weight' already has a value"):
        attach(graph, real.state_dict(), f)


def test_sources_must_agree(program, real, tmp_path, f):
    tk.save(real, one := tmp_path / "one")
    tk.save({"4.weight": real[4].weight}, same := tmp_path / "same")
    tk.save({"4.weight": real[4].weight + 1}, other := tmp_path / "other")
    with pytest.raises(tk.MismatchError, match=r"'4\.weight' in .*one and '4\.weight' in .*other .* different values"):
        attach(program, [one, other], f)
    with pytest.raises(tk.MismatchError, match=r"'1\.running_var' in buffers= .* different values"):
        attach(program, one, f, buffers=dict(conv().named_buffers()))
    with open(one, "rb") as file:
        attach(program, [file, same], f, buffers=dict(real.named_buffers()))
    assert_same(f, real, IMAGE)


@pytest.mark.parametrize(
    ("state", "cure"),
    [
        (lambda s: {"net": s, "step": 1}, {"subtree": "net"}),
        (lambda s: {f"module.{name}": t for name, t in s.items()}, {"rename": {"module.": ""}}),
    ],
)
def test_a_mismatch_that_one_prefix_cures_prints_it(program, real, path, f, state, cure):
    tk.save(state(real.state_dict()), path)
    for weights in (path, state(real.state_dict())):
        with pytest.raises(tk.MismatchError) as caught:
            attach(program, weights, f)
        assert str(caught.value).endswith("match with {}={!r}.".format(*next(iter(cure.items()))))
        attach(program, weights, f, **cure)
        assert_same(f, real, IMAGE)


def test_dtype_allows_a_cast_and_bits_are_otherwise_kept(program, path, f):
    narrow = trained(conv).bfloat16()
    tk.save(narrow, path)
    attach(program, path, f, dtype="float32")
    assert_same(f, trained(conv).bfloat16().float(), IMAGE)
    example = (IMAGE.to("meta", torch.bfloat16),)
    attach(torch.onnx.export(on_meta(conv).bfloat16(), example, optimize=False, verbose=False), path, f)
    for name, value in ir.load(f).graph.initializers.items():
        assert value.const_value.tobytes() == narrow.state_dict()[name].view(torch.int16).numpy().tobytes()


def test_what_is_not_a_graph_is_refused(real, path, f):
    tk.save(real, path)
    with pytest.raises(tk.FormatError, match="not an ONNX model"):
        attach(path, real.state_dict(), f)
    with pytest.raises(TypeError, match=r"export\(\)"):
        attach(real, path, f)
