"""What `restore` fills, what it refuses, and that a refusal changes nothing."""

import argparse
import ast
import io
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk

from support.classes import Config, Point, Stateful
from support.compare import assert_same, dumps, loads
from support.streams import Counting, Pipe
from support.training import linears, weights, with_adam


def restore(target, state, **options):
    return tk.restore(target, io.BytesIO(dumps(state)), **options)


def test_containers_and_tensors_are_filled_in_place_and_tuples_are_rebuilt():
    def state(n):
        return {
            "w": torch.full((2,), n),
            "list": [np.full(2, n), n],
            "point": Point(torch.full((1,), n), n),
            "losses": [0.5] * n,
            "seen": set(range(n)),
            "args": argparse.Namespace(lr=n),
            "best": {"loss": n} if n else {},
            "later": torch.ones(n) if n else None,
        }

    target = state(0)
    before = dict(target)
    assert restore(target, state(3)) is target
    assert_same(state(3), target)
    assert [key for key in target if target[key] is not before[key]] == ["point", "later"]
    assert target["point"].x is before["point"].x


def test_every_difference_is_listed_in_one_error_and_nothing_changes():
    saved = {"ok": torch.ones(2), "shape": torch.ones(3), "dtype": torch.ones(2), "kind": 5, "extra": {"x": 1}, "n": 1}
    target = {key: torch.zeros(2) for key in ("ok", "shape", "kind", "lacking")}
    target.update(dtype=torch.zeros(2).half(), n=0, stateful=Stateful(a=None))
    with pytest.raises(tk.MismatchError) as caught:
        restore(target, {**saved, "stateful": {"a": Config("c")}})
    assert sorted(re.findall(r"\n  '(\S+)'", str(caught.value))) == [
        "dtype", "extra/x", "kind", "lacking", "shape", "stateful/a",
    ]  # fmt: skip
    assert "'shape' is float32 (3,) in the checkpoint, and float32 (2,) in the target" in str(caught.value)
    assert "allow=['support.classes.Config']" in str(caught.value)
    assert (target["ok"].tolist(), target["n"], target["stateful"].state) == ([0, 0], 0, {"a": None})


def test_a_lenient_restore_loads_the_body_and_reports_both_heads():
    saved, target = linears("body", "head"), linears("body", "pooler")
    pooler = weights(target["pooler"])
    with pytest.warns(
        tk.TensorkeepWarning, match=r"(?s)'pooler.weight' is missing.*'head.weight' is unexpected"
    ) as caught:
        restore(target, saved, strict=False)
    assert len(caught) == 1
    assert (weights(target["body"]), weights(target["pooler"])) == (weights(saved["body"]), pooler)


def test_skipped_paths_are_neither_read_nor_changed_and_the_rest_stays_strict():
    saved = {"model": linears("body", "head", head=100_000), "log": [1, 2], "gone": {"a": 1}}
    target = {"model": linears("body", "head", "new"), "log": [0, 0]}
    head, file = weights(target["model"]["head"]), Counting(dumps(saved))
    with pytest.raises(tk.MismatchError, match=r"model/new\.weight"):
        restore(target, saved, skip=["model/head.*", "gone"])
    tk.restore(target, file, skip=["model/head.*", "*/new.*", "gone/*", "log/0"])
    assert weights(target["model"]["body"]) == weights(saved["model"]["body"])
    assert (weights(target["model"]["head"]), target["log"]) == (head, [0, 2])
    assert file.total < 10_000


def test_a_skip_that_matches_nothing_is_refused():
    with pytest.raises(tk.MismatchError, match=r"skip='haed\.\*' matches nothing.*head"):
        restore(linears("head"), linears("head"), skip=["haed.*"])


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (lambda m: {"model": nn.ModuleDict({"net": m}), "n": 1}, lambda m: {"model": m, "n": 0}),
        (lambda m: m, lambda m: nn.ModuleDict({"backbone": m})),
        (lambda m: {"state_dict": m}, lambda m: m),
        (lambda m: {"net": m, "n": 1}, lambda m: {"model": m, "n": 0}),
    ],
)
def test_a_mismatch_that_one_prefix_cures_prints_the_rename(saved, target):
    trained, fresh = linears("a", "b"), linears("a", "b")
    with pytest.raises(tk.MismatchError, match="rename=") as caught:
        restore(target(fresh), saved(trained))
    restore(target(fresh), saved(trained), rename=ast.literal_eval(re.search(r"rename=({.*})", str(caught.value))[1]))
    assert weights(fresh) == weights(trained)


def test_subtree_restores_a_model_alone():
    saved = with_adam(linears("a"), steps=1)
    assert weights(restore(linears("a"), saved, subtree="model")) == weights(saved["model"])


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrappers_leave_no_trace_in_either_direction(wrap):
    def wrapped():
        return wrap(nn.ModuleDict({"module": wrap(nn.BatchNorm1d(2)), "b": nn.Linear(2, 2)}))

    def plain():
        return nn.ModuleDict({"module": nn.BatchNorm1d(2), "b": nn.Linear(2, 2)})

    saved = wrapped()
    assert list(loads(dumps(saved))) == list(plain().state_dict())
    assert dumps(restore(plain(), saved)) == dumps(saved)
    assert dumps(restore(wrapped(), saved := plain())) == dumps(saved)


def test_a_distributed_data_parallel_wrapper_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        saved, target = linears("a"), nn.parallel.DistributedDataParallel(linears("a"))
        assert dumps(restore(target, saved)) == dumps(saved)
    finally:
        torch.distributed.destroy_process_group()


def tied():
    model = nn.ModuleDict({"emb": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)})
    model["head"].weight = model["emb"].weight
    return model


def test_a_meta_model_gets_real_memory_and_keeps_its_ties_and_its_optimizer():
    saved = with_adam(tied())
    with torch.device("meta"):
        target = with_adam(tied())
        target["model"].register_buffer("cache", torch.ones(2), persistent=False)
    with pytest.warns(tk.TensorkeepWarning, match=r"still on the meta device.*'model/cache'"):
        restore(target, saved)
    weight = target["model"]["emb"].weight
    assert weight is target["model"]["head"].weight is target["opt"].param_groups[0]["params"][0]
    assert (type(weight), weight.requires_grad) == (nn.Parameter, True)
    assert torch.equal(weight, saved["model"]["emb"].weight)


def test_meta_tensors_in_a_dict_get_real_memory_and_keep_their_views():
    def state(w):
        return {"w": w, "same": w.detach(), "row": w[1]}

    target = restore(state(torch.empty(2, 3, device="meta")), saved := state(torch.randn(2, 3)))
    assert_same(saved, target)


def test_two_values_for_one_tied_target_are_refused_unless_they_are_equal():
    untied = {"emb.weight": torch.ones(5, 4), "head.weight": torch.ones(5, 4)}
    assert restore(tied(), untied)["head"].weight.sum() == 20
    untied["head.weight"][4, 3] = 2
    with pytest.raises(tk.MismatchError, match=r"'emb.weight' is tied to 'head.weight'"):
        restore(tied(), untied)


@pytest.mark.parametrize("target", [lambda w: {"a": w[:2], "b": w[1:]}, lambda w: {"a": w[:1].expand(2), "b": w[1:]}])
def test_overlapping_targets_must_agree_too(target):
    assert restore(target(torch.zeros(3)), {"a": torch.ones(2), "b": torch.tensor([1.0, 2.0])})["b"].tolist() == [1, 2]
    with pytest.raises(tk.MismatchError, match="is tied to"):
        restore(target(torch.zeros(3)), {"a": torch.tensor([0.0, 5.0]), "b": torch.tensor([1.0, 2.0])})


def test_a_cast_happens_only_when_asked_for():
    saved, target = linears("a", "b"), linears("a", "b")
    target["a"].bfloat16()
    with pytest.raises(tk.MismatchError, match="dtype='bfloat16' would cast it"):
        restore(target, saved)
    restore(target, saved, dtype=torch.bfloat16)
    saved["a"].bfloat16()
    assert weights(target) == weights(saved)


def test_generators_are_set_in_place():
    def generators(seed):
        numpy = [np.random.default_rng(seed), np.random.RandomState(seed)]
        return [random.Random(seed), *numpy, torch.Generator().manual_seed(seed)]

    target = generators(0)
    before = list(target)
    restore(target, generators(7))
    assert dumps(before) == dumps(target) == dumps(generators(7))
    with pytest.raises(tk.MismatchError, match="MT19937"):
        restore([np.random.default_rng()], [np.random.Generator(np.random.MT19937())])


def test_rng_sets_the_global_generators():
    def draw():
        return random.random(), np.random.randn(), torch.rand(1).item()

    draw()
    data, expected = dumps({"rng": tk.RNG()}), draw()
    tk.restore({"rng": tk.RNG()}, Pipe(data))
    assert draw() == expected


def test_unusual_tensors_are_filled_in_place_or_else_rebuilt():
    def state(n):
        dense = torch.eye(3) * n
        return {
            "coo": dense.to_sparse(),
            "conj": torch.full((2,), 1j * n).conj(),
            "swapped": np.full(2, n, ">f8"),
            "objects": np.array([n, "x"], object),
            "read-only": np.frombuffer(bytes([n] * 2), np.uint8),
        }

    target = state(0)
    before = dict(target)
    restore(target, state(2))
    assert dumps(target) == dumps(state(2))
    assert [key for key in target if target[key] is not before[key]] == ["read-only"]


def test_tensors_cross_between_frameworks():
    target = restore([np.zeros(2, "f4"), torch.zeros(2, dtype=torch.int64)], [torch.ones(2), np.arange(2)])
    assert_same([np.ones(2, "f4"), torch.arange(2)], target)


def test_autograd_notices_that_a_restored_tensor_changed():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    restore([weight], [torch.zeros(2)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_a_fresh_object_has_not_made_comes_from_the_file():
    saved = Stateful(n=2, items=[torch.ones(1)], buffer=torch.ones(3), made_later={"w": torch.ones(1)}, table={5: 1})
    target = restore(Stateful(n=0, items=[], buffer=torch.empty(0), table={1: 1}), saved)
    assert_same(saved.state, target.state)
    assert weights(restore(nn.LazyLinear(3), linear := nn.Linear(2, 3))) == weights(linear)


class ClearsFirst(Stateful):
    def load_state_dict(self, state):
        self.state["log"].clear()
        self.state["log"].extend(state["log"])
        self.state["w"].zero_().add_(state["w"])


def test_an_object_is_never_handed_its_own_containers_or_tensors():
    target = restore(ClearsFirst(log=[0], w=torch.zeros(1)), Stateful(log=[1, 2], w=torch.ones(1)))
    assert_same({"log": [1, 2], "w": torch.ones(1)}, target.state)


def test_an_opaque_for_a_plain_place_arrives_with_a_warning():
    with pytest.warns(tk.TensorkeepWarning, match="allow="):
        assert type(restore({"config": None}, {"config": Config("c")})["config"]) is tk.Opaque
    assert restore(Stateful(a=None), {"a": Config("c")}, allow=[Config]).state == {"a": Config("c")}


def test_a_target_with_a_cycle_or_at_full_depth_is_walked():
    def state(n):
        deep = [torch.full((1,), n)]
        for _ in range(990):
            deep = [deep]
        top = {"deep": deep, "n": n}
        top["self"] = top
        return top

    assert dumps(restore(state(0), state(1))) == dumps(state(1))


def test_damage_found_midway_says_that_the_target_may_be_partly_written():
    data = bytearray(dumps(linears("a")))
    data[-1] ^= 1
    with pytest.raises(tk.CorruptError, match="partly written"):
        tk.restore(linears("a"), io.BytesIO(data))
