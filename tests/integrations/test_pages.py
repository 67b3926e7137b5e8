"""What the pages promise about every integration."""

import re

import pytest

from support.pages import examples
from support.process import TESTS, python

LIBRARIES = {
    "torch": ["torch"],
    "deepspeed": ["deepspeed"],
    "lightning": ["lightning", "lightning_fabric"],
    "transformers": ["transformers"],
    "onnx": ["onnx", "onnx_ir"],
    "dcp": ["torch"],
    "megatron": ["megatron"],
}


@pytest.mark.parametrize("page", ["onnx.md", "transformers.md"])
def test_the_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_page_and_the_module_name_a_tested_version(name):
    source = TESTS.parent / "src" / "tensorkeep" / "integrations" / name
    module = source / "__init__.py" if source.is_dir() else source.with_suffix(".py")
    stated = (
        re.search(r"(?i)tested with\s+(?:[\w-]+\s+)?(\d[\d.]*\d)", file.read_text("utf-8"))[1]
        for file in (module, TESTS.parent / "docs" / f"{name}.md")
    )
    assert next(stated) == next(stated)


def test_a_missing_library_gives_its_install_command():
    said = python(
        """
        import importlib, sys
        sys.modules.update(dict.fromkeys(sys.argv[2].split()))
        for name in sys.argv[1].split():
            try:
                importlib.import_module(f"tensorkeep.integrations.{name}")
            except ImportError as error:
                print(error)
        """,
        " ".join(LIBRARIES),
        " ".join(library for libraries in LIBRARIES.values() for library in libraries),
    )
    commands = [line.partition("pip install ")[2] for line in said.splitlines()]
    assert commands == [
        "'.[torch]'",
        "deepspeed",
        "lightning",
        "'.[transformers]'",
        "'.[onnx]'",
        "'.[torch]'",
        "megatron-core",
    ]
