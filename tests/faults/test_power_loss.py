"""The power fails after each operation in turn. What a save had returned from is never lost."""

import os
import shutil

import numpy as np
import pytest

import tensorkeep as tk

from support.power import Disk, lay_out


class Killed(BaseException):
    pass


def state(version):
    return [np.full(1200, version), np.full(1100, version)]


@pytest.fixture(params=["buffered", "direct"])
def history(request, tmp_path, layout):
    """A first save, a second, a third that dies just after its rename, and a fourth.

    Gives the disk, and for each operation the versions that may be found if the power fails after it.
    """
    root = tmp_path / "live"
    root.mkdir()
    allowed, possible = [], {None}
    with pytest.MonkeyPatch.context() as monkeypatch:
        disk = Disk(root, monkeypatch)
        replace = os.replace

        def replace_and_die(*args):
            replace(*args)
            raise Killed

        for version in (1, 2, 3, 4):
            possible = possible | {version}
            monkeypatch.setattr(os, "replace", replace_and_die if version == 3 else replace)
            try:
                tk.save(state(version), root / "state", io=request.param, **layout)
            except Killed:
                continue
            finally:
                allowed += [possible] * (len(disk.log) - len(allowed))
            allowed[-1] = possible = {version}
    return disk, allowed


def version_in(tree, folder):
    lay_out(tree, folder)
    try:
        first, second = tk.load(folder / "state")
        (version,) = {*first, *second}
    except (FileNotFoundError, tk.FormatError):  # the second, of a folder that is still empty
        return None
    except tk.CorruptError:
        return "corrupt"
    finally:
        shutil.rmtree(folder)
    return version


def violations(history, folder, without=None):
    disk, allowed = history
    for cut, versions in enumerate(allowed, 1):
        for tree in disk.aftermaths(cut, without):
            if (found := version_in(tree, folder)) not in versions:
                yield cut, found


def test_the_old_or_the_new_checkpoint_survives(history, tmp_path):
    assert list(violations(history, tmp_path / "after")) == []


def test_the_check_fails_when_any_one_sync_is_taken_out(history, tmp_path, layout):
    sites = history[0].sync_sites()
    assert len(sites) >= (6 if layout else 2)
    assert [site for site in sites if not any(violations(history, tmp_path / "after", without=site))] == []
