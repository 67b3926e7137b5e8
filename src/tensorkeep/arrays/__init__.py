"""One adapter for each framework. None is imported until one of its values turns up."""

import importlib
import sys
from functools import cache
from typing import Any

import numpy as np

from tensorkeep.arrays.base import Adapter
from tensorkeep.errors import FormatError, UnsupportedError, quote, require_release

FRAMEWORKS = ("numpy", "torch", "jax")


@cache
def adapter(framework: str) -> Adapter:
    if framework not in FRAMEWORKS:
        raise FormatError(
            f'this release has no adapter for the framework {quote(framework)}. Load with framework="numpy".'
        )
    try:
        library = importlib.import_module(framework)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'this needs {framework}, which is not installed. Load with framework="numpy", or install '
            f"tensorkeep's extra of that name: pip install '.[{framework}]' in its source folder."
        ) from error
    if framework == "jax":
        require_release(library, 0, 10)
    found: Adapter = importlib.import_module(f"{__name__}.{framework}_adapter").ADAPTER
    return found


def owner_of(value: Any) -> Adapter | None:
    """The adapter of the framework that a value's type comes from."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return adapter("torch")
    if isinstance(value, (np.ndarray, np.generic, np.dtype)):
        return adapter("numpy")
    package = str(type(value).__module__).partition(".")[0]
    package = "jax" if package == "jaxlib" else package
    return adapter(package) if package in FRAMEWORKS else None


def is_jax_device(device: Any) -> bool:
    """Whether `device=` is one of JAX's devices or shardings."""
    return str(type(device).__module__).partition(".")[0] in ("jax", "jaxlib")


def check_framework(framework: str) -> None:
    if framework not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}, not {framework!r}")
