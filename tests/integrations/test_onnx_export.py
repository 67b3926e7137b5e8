import io
import os

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.integrations.onnx import export

from support.onnx_models import IMAGE, TOKENS, Tangled, assert_same, conv, on_meta, trained


@pytest.fixture
def f(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.onnx"


def data_size(f):
    (data,) = f.parent.glob("*.data")
    return data.stat().st_size


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"opset_version": 17}], ids=str)
def test_conv_with_batch_norm_gives_torchs_outputs(path, f, options):
    real, model = trained(conv), on_meta(conv)
    tk.save({"model": real, "step": 3}, path)
    export(model, (IMAGE,), f, weights=path, subtree="model", input_names=["image"], output_names=["y"], **options)
    assert_same(f, real, IMAGE)
    proto = onnx.load(f, load_external_data=False)
    assert [value.name for value in (*proto.graph.input, *proto.graph.output)] == ["image", "y"]
    assert proto.opset_import[0].version == options.get("opset_version", proto.opset_import[0].version)
    assert {entry.key for t in proto.graph.initializer for entry in t.external_data} == {"location", "offset", "length"}
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_a_model_with_values_takes_the_given_weights_even_when_optimized(path, f):
    real, fresh = trained(conv), conv()
    before = {name: tensor.clone() for name, tensor in fresh.state_dict().items()}
    torch.save(real.to(memory_format=torch.channels_last).state_dict(), path)
    export(fresh, IMAGE, f, weights=path, optimize=True, keep_initializers_as_inputs=True)
    assert_same(f, real, IMAGE)
    assert "1.running_var" in [value.name for value in onnx.load(f).graph.input]
    assert all(torch.equal(before[name], tensor) for name, tensor in fresh.state_dict().items())


def test_a_model_with_values_needs_no_weights(f):
    real, seen = trained(Tangled), []
    export(real, (TOKENS,), f, progress=lambda done, total: seen.append((done, total)))
    assert_same(f, real, TOKENS)
    assert data_size(f) < 1.1 * real.embed.weight.nbytes
    assert seen[-1] == (data_size(f) + f.stat().st_size,) * 2


@pytest.mark.parametrize("kept", ["embed.weight", "head.weight"])
def test_a_tied_weight_is_found_under_any_name_and_written_once(tmp_path, f, kept):
    real = trained(Tangled)
    state = {name: tensor.clone() for name, tensor in real.state_dict().items()}
    shards = [tmp_path / "one.safetensors", tmp_path / "two.tk"]
    safetensors.torch.save_file({f"net.{kept}": state[kept], "net.first.bias": state["first.bias"]}, shards[0])
    tk.save({f"net.again.{name}": state[f"again.{name}"] for name in ("weight", "bias")}, shards[1])
    shapes = ({0: "batch", 1: "length"},)
    export(
        on_meta(Tangled),
        (TOKENS,),
        f,
        weights=shards,
        rename={"net.": ""},
        buffers=real.extras(),
        dynamic_shapes=shapes,
    )
    assert_same(f, real, torch.arange(35).reshape(5, 7))
    assert [axis.dim_param for axis in onnx.load(f).graph.input[0].type.tensor_type.shape.dim] == ["batch", "length"]
    assert data_size(f) < 1.1 * real.embed.weight.nbytes


def test_weights_that_only_the_checkpoint_ties_are_written_once(path, f):
    def make():
        return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)).eval()

    real, x = trained(make), torch.ones(1, 64)
    real[1].weight = real[0].weight
    tk.save(real, path)
    export(on_meta(make), (x.to("meta"),), f, weights=path)
    assert_same(f, real, x)
    assert data_size(f) == 64 * 64 * 4


def test_every_mismatch_is_listed_before_anything_is_written(path, f):
    state = trained(Tangled).state_dict()
    state["head.weight"] = state["head.weight"] + 1
    del state["first.bias"], state["again.bias"]
    state["first.weight"], state["again.weight"] = torch.zeros(16, 8), torch.zeros(16, 16).half()
    tk.save(state, path)
    with pytest.raises(tk.MismatchError) as caught:
        export(on_meta(Tangled), (TOKENS,), f, weights=path, buffers={"shfit": torch.zeros(16)})
    lines = str(caught.value).replace(str(path), "FILE").splitlines()
    assert lines[0].startswith(str(f))
    assert {line.strip() for line in lines[1:]} == {
        "'first.bias' or 'again.bias' is missing from the weights",
        "'frequencies' has no value, and is in no state dict: pass it in buffers=",
        "'shift' has no value, and is in no state dict: pass it in buffers=",
        "'embed.weight' in FILE and 'head.weight' in FILE are one tensor in the model, and have different values",
        "'first.weight' is float32 (16, 8) in FILE, and the graph needs float32 (16, 16)",
        "'again.weight' is float16 (16, 16) in FILE, and the graph needs float32 (16, 16) "
        "(dtype='float32' allows the cast)",
        "'shfit' in buffers= is none of the model's",
    }
    assert not os.listdir(f.parent)


def test_a_models_own_values_never_make_up_for_a_missing_weight(f):
    state = trained(conv).state_dict()
    del state["1.running_mean"]
    with pytest.raises(tk.MismatchError, match=r"'1\.running_mean' is missing from the weights"):
        export(conv(), (IMAGE,), f, weights=state)


def test_a_meta_model_without_weights_says_so(f):
    with pytest.raises(tk.MismatchError, match=r"'0\.weight' has no value: pass weights="):
        export(on_meta(conv), (IMAGE,), f)


def test_a_model_with_values_keeps_what_is_outside_its_state_dict(f):
    real, fresh = trained(Tangled), Tangled()
    real.shift = torch.full((16,), 3.0)
    stale = {**real.state_dict(), "frequencies": torch.zeros(16)}
    export(fresh, (TOKENS,), f, weights=stale, buffers={"shift": real.shift})
    assert_same(f, real, TOKENS)
    assert fresh.shift[0] == 0


def test_a_view_of_a_weight_never_keeps_the_old_values(f):
    model = Tangled()
    model.shift = model.first.weight.detach()[0]
    with pytest.raises(tk.MismatchError, match="'shift' has no value"):
        export(model, (TOKENS,), f, weights=trained(Tangled).state_dict())


def test_a_weight_that_the_code_takes_out_of_the_trace_is_refused(f):
    class Raw(nn.Linear):
        def forward(self, x):
            return x @ self.weight.data

    with pytest.raises(tk.MismatchError, match=r"reaches by \.data"):
        export(Raw(6, 6).eval(), (IMAGE,), f, weights=Raw(6, 6).state_dict())


def test_extra_state_is_not_passed_over_in_silence(f):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2.0}

    with pytest.warns(tk.TensorkeepWarning, match=r"'_extra_state'.*set_extra_state"):
        export(Scaled(6, 6).eval(), (IMAGE,), f, weights=Scaled(6, 6).state_dict())


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4, batch_first=True)
        self.turn = nn.Parameter(torch.full((40, 4), 1 + 2j))
        self.gate = nn.Parameter(torch.tensor(1.0))
        self.tables = [torch.arange(4.0)]
        self.eval()

    def forward(self, x):
        return self.rnn(x + self.tables[0])[0] * self.gate + torch.view_as_real(self.turn).sum()


def test_recurrent_complex_scalar_and_listed_tensors(path, f):
    real, model, x = trained(Odd), on_meta(Odd), torch.ones(1, 3, 4)
    tk.save(real, path)
    with pytest.raises(tk.MismatchError, match=r"'tables\.0' has no value"):
        export(model, (x,), f, weights=path)
    export(model, (x,), f, weights=path, buffers={"tables.0": real.tables[0]})
    assert_same(f, real, x)
    assert model.tables[0].is_meta


def test_a_compiled_model_takes_plain_names(path, f):
    real = trained(conv)
    tk.save(real, path)
    export(torch.compile(on_meta(conv), backend="eager").eval(), (IMAGE,), f, weights=path)
    assert_same(f, real, IMAGE)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dynamo": False}, ValueError, "dynamo=False"),
        ({"external_data": False}, ValueError, "external_data=False"),
        ({"export_params": False}, ValueError, "export_params=False"),
        ({"verify": True}, ValueError, "verify=True"),
        ({"subtree": "model"}, ValueError, "weights="),
        ({"buffers": {"a": torch.zeros(1, device="meta")}}, TypeError, "has values"),
        ({"buffers": [torch.zeros(1)]}, TypeError, "dict"),
        ({"weights": "absent.pt"}, FileNotFoundError, "absent.pt"),
        ({"f": io.BytesIO()}, TypeError, "must be a path"),
        ({"f": "absent/model.onnx"}, FileNotFoundError, "absent"),
        ({"f": "."}, ValueError, "regular file"),
        ({"model": "model.onnx"}, TypeError, "attach"),
    ],
)
def test_a_slip_is_refused_before_the_trace(f, options, error, words):
    with pytest.raises(error, match=words):
        export(**{"model": nn.Module(), "args": (), "f": f, **options})


def test_the_checkpoint_is_never_the_destination(path):
    tk.save(conv(), path)
    with pytest.raises(ValueError, match="holds the weights"):
        export(conv(), (IMAGE,), path, weights=[path])
