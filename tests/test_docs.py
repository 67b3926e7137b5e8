import pytest

from support import ranks
from support.pages import examples


@pytest.mark.parametrize("page", ["../README.md", "guide.md", "series.md", "compression.md"])
def test_the_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})


def run_on_a_rank(rank, folder):
    pytest.MonkeyPatch().chdir(folder)
    exec(examples("distributed.md"), {})


def test_the_example_for_many_ranks_runs(tmp_path):
    ranks.run(2, run_on_a_rank, tmp_path)
