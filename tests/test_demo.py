import subprocess
import sys

import pytest

from support.process import TESTS, environment


@pytest.mark.big
def test_the_demo_resumes_bit_for_bit_and_says_when_it_has_no_download(tmp_path):
    offline = environment(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty-cache"))
    command = [sys.executable, TESTS.parent / "examples/demo.py"]
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "could not be downloaded" in done.stdout
    assert "matches bit for bit" in done.stdout
    assert not list(tmp_path.glob("demo-*"))
