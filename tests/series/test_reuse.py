import errno
import os
import shutil
import weakref

import numpy as np
import pytest

import tensorkeep as tk

from support.compare import assert_same
from support.series import bytes_on_disk, damage

MB = 10**6


def noise(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def finetuning(step, frozen):
    return {"model": {**frozen, "adapter": noise(MB, 1000 + step)}, "step": step}


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("how", ["one series", "async", "a series for each step"])
def test_five_steps_share_what_is_frozen(root, count, how):
    frozen = {f"layer{n}": noise(100 * MB // count, n) for n in range(count)}
    run = tk.Series(root)
    for step in range(5):
        if how == "a series for each step":
            run.close()
            run = tk.Series(root)
        (run.save_async if how == "async" else run.save)(step, finetuning(step, frozen))
    run.close()
    assert bytes_on_disk(root) < 110 * MB
    for step in range(4):
        shutil.rmtree(run.path(step))
    tk.verify(run.path(4))
    assert_same(finetuning(4, frozen), run.load())


@pytest.mark.parametrize("compress", [False, True])
def test_what_is_seen_unchanged_gets_a_file_that_later_steps_share(root, compress):
    with tk.Series(root, compress=compress) as run:
        for step in range(6):
            run.save(step, finetuning(step, {"base": noise(3 * MB, 0)}))
        assert 12 * MB < bytes_on_disk(root) < 12.2 * MB
        for step in range(6):
            assert_same(finetuning(step, {"base": noise(3 * MB, 0)}), run.load(step))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: np.concatenate([w[:-1], w[-1:] ^ 1]),
        lambda w: w.view(np.int8),
        lambda w: w.reshape(2, -1),
        lambda w: w.reshape(2, -1).copy("F"),
        lambda w: w[: 4 << 20],
        lambda w: w.tobytes(),
    ],
)
@pytest.mark.parametrize("compress", [False, True])
def test_any_change_to_a_shared_tensor_is_saved(root, change, compress):
    w = noise(5 * MB, 0)
    with tk.Series(root, compress=compress) as run:
        for step, value in enumerate([w, w, change(w), w]):
            run.save(step, {"w": value, "other": noise(MB, 1)})
            assert_same({"w": value, "other": noise(MB, 1)}, run.load())


@pytest.mark.parametrize("how", ["flip", "cut", "lose data"])
@pytest.mark.parametrize("reopen", [False, True])
def test_a_damaged_file_is_not_passed_on(root, how, reopen):
    state, run = {"w": noise(MB, 0)}, tk.Series(root)
    run.save(1, state)
    damage(run.path(1), how)
    if reopen:
        run.close()
        run = tk.Series(root)
    run.save(2, state)
    assert_same(state, run.load(2))


def test_without_hard_links_or_with_reuse_off_the_bytes_are_written_again(root, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "no links here")

    state = {"w": noise(MB, 0)}
    with tk.Series(root, reuse=False) as run:
        run.save(1, state), run.save(2, state)
    monkeypatch.setattr(os, "link", refuse)
    with tk.Series(root) as run:
        run.save(3, state), run.save(4, state)
        assert_same(state, run.load())
    assert bytes_on_disk(root) > 4 * MB


def test_comparing_holds_one_lazy_tensor_at_a_time(root):
    alive = weakref.WeakValueDictionary()

    def make(seed):
        assert not alive
        alive[seed] = made = np.full(5 * MB, seed, np.uint8)
        return made

    with tk.Series(root) as run:
        for step in range(2):
            run.save(step, [tk.Lazy([5 * MB], "uint8", lambda n=n + step: make(n)) for n in range(3)])
        assert [part[-1] for part in run.load()] == [1, 2, 3]
