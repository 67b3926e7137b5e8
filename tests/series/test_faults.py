"""A series against a simple model, with crashes, failed writes and power cuts anywhere."""

import errno
import itertools
import math
import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tensorkeep as tk

from support.power import Disk, lay_out
from support.series import damage

CHANGES = ["pwrite", "fsync", "replace", "unlink", "rmdir", "mkdir", "link"]
HALF_DELETED = "(?s).*manifest.tensorkeep is missing"  # what an interrupted rewind leaves
FROZEN = np.arange(9000.0)


class Crash(BaseException):
    pass


def state(version):
    return {"version": version, "frozen": FROZEN, "w": np.full(100, version)}


def version_of(found):
    assert np.array_equal(found["frozen"], FROZEN)
    assert set(found["w"]) == {found["version"]}
    return found["version"]


@contextmanager
def failing(number, crash):
    """After a crash, no call that would tidy up has any effect."""
    count = itertools.count()

    def wrap(real):
        def call(*args, **options):
            at = next(count)
            if crash and at >= number:
                raise Crash
            if at == number:
                raise OSError(errno.ENOSPC, "No space left")
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in CHANGES:
            monkeypatch.setattr(os, name, wrap(getattr(os, name)))
        yield


class Machine(RuleBasedStateMachine):
    """The model is a dict from each step on disk to its version and its loss."""

    @initialize(
        last=st.none() | st.integers(1, 3), every=st.sampled_from([None, 4]), best=st.none() | st.integers(1, 2)
    )
    def start(self, last, every, best):
        self.root = Path(tempfile.mkdtemp()) / "run"
        self.policy = {"keep_last": last, "keep_every": every, "keep_best": best and ("loss", "min", best)}
        self.run = tk.Series(self.root, **self.policy)
        self.model, self.versions = {}, itertools.count(1)

    def teardown(self):
        if hasattr(self, "run"):
            self.run.close()
            shutil.rmtree(self.root.parent)

    def kept(self, steps):
        last, every, best = self.policy.values()
        if not (last or every or best):
            return steps
        order = sorted(steps)
        ranked = sorted((steps[step][1], step) for step in order if not math.isnan(steps[step][1]))
        wanted = {*order[-(last or 1) :], *(step for _, step in ranked[: best[2] if best else 0])}
        return {step: steps[step] for step in order if step in wanted or (every and step % every == 0)}

    def on_disk(self):
        reader = tk.Series(self.root)
        return {step: version_of(reader.load(step)) for step in reader.steps()}

    @rule()
    def reopen(self):
        self.run.close()
        self.run = tk.Series(self.root, **self.policy)

    @rule(
        jump=st.sampled_from([1, 1, 1, 2, 3, 0, -2]),
        loss=st.sampled_from([math.nan, 0.1, 0.2, 0.3, 0.4]),
        background=st.booleans(),
        fault=st.none() | st.integers(0, 30),
        crash=st.booleans(),
    )
    def save(self, jump, loss, background, fault, crash):
        step, version = max(0, max(self.model, default=0) + jump), next(self.versions)
        after = {**{old: found for old, found in self.model.items() if old < step}, step: (version, loss)}
        succeeded = False
        with warnings.catch_warnings(), failing(10**6 if fault is None else fault, crash), suppress(OSError, Crash):
            warnings.filterwarnings("ignore", ".*could not be deleted")
            save = self.run.save_async if background else self.run.save
            save(step, state(version), metrics={"loss": loss}, rewind=jump < 1)
            self.run.wait()
            succeeded = True
        found = self.on_disk()
        committed = found.get(step) == version
        assert committed or not succeeded
        must = self.kept(after) if committed else self.model
        may = {**self.model, **after} if committed else self.model
        assert {(old, must[old][0]) for old in must} <= found.items() <= {(old, may[old][0]) for old in may}
        if fault is None:
            assert succeeded
            assert found.keys() == must.keys()
        self.model = {old: may[old] for old in found}
        if crash:
            self.reopen()

    @precondition(lambda self: len(self.model) > 1)
    @rule()
    def pass_over_a_damaged_step(self):
        newest = max(self.model)
        damage(self.run.path(newest), "flip manifest")
        del self.model[newest]
        with pytest.warns(tk.TensorkeepWarning, match=f"step {newest}: "):
            assert version_of(self.run.load()) == self.model[max(self.model)][0]
        self.model[newest] = (next(self.versions), 0.25)
        self.run.save(newest, state(self.model[newest][0]), metrics={"loss": 0.25})
        self.model = self.kept(self.model)
        assert self.on_disk() == {step: version for step, (version, _) in self.model.items()}

    @invariant()
    def a_resume_gets_the_newest(self):
        if self.model:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", HALF_DELETED)
                assert version_of(self.run.load()) == self.model[max(self.model)][0]


Machine.TestCase.settings = settings(
    max_examples=settings().max_examples // 8, stateful_step_count=16, phases=[Phase.generate]
)
TestASeriesNeverLosesAStepThatItShouldKeep = Machine.TestCase


def test_a_power_cut_leaves_the_last_step_that_returned_or_the_next(tmp_path):
    live, allowed, last = tmp_path / "live", [], None
    live.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        disk = Disk(live, monkeypatch)
        monkeypatch.setattr("tensorkeep.stores.local_claim._release", lambda path, file: file.close())
        with tk.Series(live / "run", keep_last=2) as run:
            for version, step in enumerate([1, 2, 3, 4, 2]):
                run.save(step, state(version), rewind=True)
                allowed += [{last, version}] * (len(disk.log) - len(allowed))
                last = version
    for cut, versions in [*enumerate(allowed, 1), (len(allowed), {last})]:
        for tree in disk.aftermaths(cut)[:5]:
            lay_out(tree, after := tmp_path / "after")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", HALF_DELETED)
                reader = tk.Series(after / "run")
                found = {step: version_of(reader.load(step)) for step in reader.steps()}
                newest = reader.resume(state(-1) | {"frozen": FROZEN.copy()})["version"]
            assert (newest if found else None) in versions
            shutil.rmtree(after)
