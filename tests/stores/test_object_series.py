"""A series in a bucket, and writers that cannot see each other."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.locations import Place
from tensorkeep.stores import object_draft

from support.buckets import IMPATIENT
from support.command import run
from support.compare import assert_same
from support.process import python
from support.series import fill, state

FROZEN = np.random.default_rng(0).random(1 << 18)


@pytest.fixture
def root(bucket):
    return f"{bucket.url}/run"


def uploaded(bucket):
    return sum(request.size for request in bucket.proxy.requests)


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_files_are_copied_on_the_server(bucket, root, compress):
    for steps in ((1, 2, 3), (4,)):
        with tk.Series(root, keep_last=1, compress=compress) as series:
            for step in steps:
                bucket.proxy.reset()
                series.save(step, {"frozen": FROZEN, **state(step)})
        assert uploaded(bucket) < FROZEN.nbytes / 50
        assert_same({"frozen": FROZEN, **state(step)}, series.load())
        assert {key.split("/")[1] for key in bucket} == {f"step-{step:08}"}


@pytest.mark.parametrize("how", ["the copy is refused", "the original is damaged"])
def test_a_file_that_cannot_be_copied_is_uploaded(bucket, root, how):
    with tk.Series(root) as series:
        series.save(1, FROZEN)
        if "damaged" in how:
            bucket.damage(next(key for key in bucket if "data-" in key))
        else:
            bucket.proxy.rule = lambda r: "400" if r.method == "PUT" and "data-" in r.path and not r.size else None
        series.save(2, FROZEN)
        assert_same(FROZEN, series.load(2))


@pytest.mark.parametrize("how", ["flip data", "flip manifest", "lose data", "lose manifest"])
def test_a_damaged_step_is_passed_over(bucket, root, how):
    fill(root, 1, 2)
    key = next(key for key in bucket if f"00002/{how.split()[1]}" in key)
    bucket.damage(key) if "flip" in how else bucket.boto.delete_object(Bucket=bucket.name, Key=key)
    run("verify", root, code=1)
    with tk.Series(root) as series:
        with pytest.warns(tk.TensorkeepWarning, match="using step 1"):
            assert_same(state(1), series.resume(state(0)))
        series.save(2, state(2))
    run("verify", root, code=0)
    assert [step["step"] for step in run("inspect", root, "--json", code=0).json["steps"]] == [1, 2]


def test_a_failing_server_is_never_taken_for_damage_or_a_fresh_start(bucket, root):
    fill(root, 1, 2)
    for failing in ("list-type", "00002/data-"):
        bucket.proxy.rule = lambda request, failing=failing: "503" if failing in request.path else None
        with pytest.raises(OSError, match="kept failing"):
            tk.Series(root, storage_options=IMPATIENT).resume(state(0))


@pytest.mark.parametrize("fault", ["lasting", "lost replies"])
def test_whichever_write_fails_there_is_a_whole_step(bucket, fault):
    """From the nth request that changes something, all fail, as they do for a writer that has died."""
    for count in range(20):
        root, seen = f"{bucket.url}/run{count}", []

        def rule(request, count=count, seen=seen):
            seen += [request] * (request.method in ("PUT", "POST"))
            return None if len(seen) <= count else "500" if fault == "lasting" else "lose reply"

        series = tk.Series(root, keep_last=1, storage_options={"retry_config": {"max_retries": 0}})
        series.save(1, state(1))
        bucket.proxy.rule = rule
        try:
            series.save(2, state(2))
            acceptable = [2]
        except (OSError, tk.TensorkeepWarning):
            acceptable = [1, 2]
        bucket.proxy.heal()
        assert_same(series.load(), state(series.loaded_step))
        assert series.loaded_step in acceptable
        series.save(3, state(3))
        series.close()
        if len(seen) <= count:
            break
    assert 5 < count < 19
    assert {key.split("/")[1] for key in bucket} == {"step-00000003"}


def test_listings_of_more_than_1000_keys_are_read_to_their_end(bucket, root):
    fill(root, 5000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: bucket.put(f"run/step-{step:08}/manifest.tensorkeep", b""), range(1010)))
    bucket.proxy.reset()
    bucket.proxy.harm_once_each("503", lambda request: "continuation-token" in request.path)
    assert tk.Series(root, storage_options=IMPATIENT).steps() == [*range(1010), 5000]
    assert bucket.proxy.harmed >= 2 and len(bucket.proxy.requests) < 20


def test_a_new_process_takes_over_and_the_old_writer_stops(root):
    newcomer = "import sys, os, tensorkeep as tk; tk.Series(sys.argv[1]).save(2, 'new'); os._exit(0)"
    with tk.Series(root) as old:
        old.save(1, "old")
        python(newcomer, root)
        with pytest.raises(tk.TensorkeepError, match="another Series"):
            old.save(3, "old")
    with tk.Series(root) as after_the_kill:
        assert after_the_kill.load() == "new"
        after_the_kill.save(3, "newest")


def test_a_writer_that_is_taken_over_during_a_save_does_not_commit(bucket, root):
    with tk.Series(root) as series:
        series.save(1, state(1))
        with pytest.raises(tk.TensorkeepError, match="has taken over"):
            series.save(2, state(2), progress=lambda *counts: bucket.put("run/.tensorkeep-writer", b"0" * 16))
        assert series.steps() == [1] and not any("00002" in key for key in bucket)


def test_a_silent_writer_is_cleared_away_and_can_then_not_commit(bucket, root, monkeypatch):
    store = Place(root, "write").folder()
    draft = store.draft("manifest.tensorkeep")
    draft.begin()
    bucket.put(data := f"run/data-{draft.token}-00000.safetensors", b"of a paused writer")
    tk.save(state(1), root, max_file_size="1MB")
    assert data in bucket
    monkeypatch.setattr(object_draft, "SILENCE", timedelta(0))
    tk.save(state(2), root, max_file_size="1MB")
    assert not any(draft.token in key for key in bucket)
    draft.open(0)
    with pytest.raises(OSError, match="took this save for dead"):
        draft.commit()
    assert draft.close()
    assert_same(state(2), tk.load(root))


def test_a_step_is_saved_even_if_old_ones_may_not_be_deleted(bucket, root):
    bucket.make_public("s3:GetObject", "s3:PutObject", "s3:ListBucket")
    with tk.Series(root, keep_last=1, storage_options={"skip_signature": True}) as series:
        series.save(1, state(1))
        with pytest.warns(tk.TensorkeepWarning, match="could not be deleted.*Access is denied"):
            series.save(2, state(2))
        assert_same(state(2), series.load())
