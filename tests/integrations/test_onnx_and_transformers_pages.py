import pytest

from support.pages import examples
from support.process import python


@pytest.mark.parametrize("page", ["onnx.md", "transformers.md"])
def test_the_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})


def test_a_missing_library_gives_its_install_command():
    python(
        """
        import importlib, sys, pytest
        sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "transformers"]))
        for name in ("onnx", "transformers"):
            with pytest.raises(ImportError, match=rf"needs {name}.*pip install '.\\\\[{name}]'"):
                importlib.import_module(f"tensorkeep.integrations.{name}")
        """
    )
