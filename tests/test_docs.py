import re

import pytest

from support.process import TESTS


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_run(tmp_path, monkeypatch, page):
    blocks = re.findall(r"```python\n(.*?)```", (TESTS.parent / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
