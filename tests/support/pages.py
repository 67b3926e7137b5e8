"""The examples in the docs."""

import re

from support.process import TESTS


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs" / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return "\n".join(blocks)
