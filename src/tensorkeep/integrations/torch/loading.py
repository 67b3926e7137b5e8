"""A load with torch's meaning. A stock file that our reader cannot build goes to torch; a damaged one never does."""

import mmap as mapping
import os
import pickle
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from tensorkeep.errors import CorruptError, FormatError, LimitError, TensorkeepError, UnsupportedError, quote
from tensorkeep.integrations.torch import devices, stock
from tensorkeep.integrations.torch.permit import Allowing, RefusedError, Trusting
from tensorkeep.integrations.torch.settings import Settings
from tensorkeep.transfer.progress import metering
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Options
from tensorkeep.tree.opaque import Opaque


class DamagedError(CorruptError, RuntimeError, pickle.UnpicklingError):
    """Also what a caller of `torch.load` catches to pass over a bad file, like the next two."""


class EmptyError(DamagedError, EOFError):
    pass


class StrangeError(FormatError, RuntimeError, pickle.UnpicklingError):
    pass


def is_trusted(weights_only: bool | None, pickle_module: Any, settings: Settings) -> bool:
    """Whether anything may be built: by the arguments, torch's two environment variables, or `trust`."""
    always, never = (
        os.getenv(f"TORCH_FORCE_{word}WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
        for word in ("", "NO_")
    )
    if always and never:
        raise RuntimeError(
            "Only one of `TORCH_FORCE_WEIGHTS_ONLY_LOAD` or `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD` may be set"
        )
    if weights_only is None and never:
        warnings.warn("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, forcing weights_only=False.", stacklevel=3)
    if weights_only is None:
        weights_only = pickle_module is None and not never
    if (always or weights_only) and pickle_module is not None:
        raise RuntimeError("Can not safely load weights when explicit pickle_module is specified")
    return not always and (not weights_only or settings.options.get("trust", False))


def read(
    location: Any,
    map_location: Any,
    settings: Settings,
    trusted: bool,
    *,
    mmap: bool = False,
    pickle_module: Any = None,
    pickle_args: Mapping[str, Any] = {},
) -> Any:
    is_path = stock.is_path(location)
    if mmap and not is_path:
        raise ValueError("f must be a file path in order to use the mmap argument")
    permit = Trusting(pickle_module) if trusted else Allowing(settings.allow)
    shared = mmap and torch.serialization.get_default_mmap_options() not in (
        None,
        getattr(mapping, "MAP_PRIVATE", None),
    )
    if not stock.is_stock(location):
        if shared:
            raise UnsupportedError("a checkpoint cannot be mapped with MAP_SHARED: a write would break its checksums.")
        return _read(location, map_location, settings, permit, mmap)
    if not (shared or pickle_args or pickle_module not in (None, pickle) or _needs_torch()):
        position = None if is_path else location.tell()
        try:
            return _read(location, map_location, settings, permit, mmap, is_stock=True)
        except (FormatError, LimitError, UnsupportedError) as error:
            if type(error) is RefusedError:
                raise
            if position is not None:
                location.seek(position)
    with permit.for_torch(settings.allow) if isinstance(permit, Allowing) else nullcontext():
        return stock.load(location, map_location, pickle_module, weights_only=not trusted, mmap=mmap, **pickle_args)


def _needs_torch() -> bool:
    """Its settings that have a meaning for its own format alone."""
    other_order = torch.serialization.get_default_load_endianness() is torch.serialization.LoadEndianness.BIG
    return other_order or stock.skips_data() or torch._guards.detect_fake_mode(None) is not None


def _read(
    location: Any,
    map_location: Any,
    settings: Settings,
    permit: Allowing | Trusting,
    mmap: bool,
    is_stock: bool = False,
) -> Any:
    def build(source: Source) -> Any:
        if not is_stock:  # torch does not mind what follows its own
            source.check_length()
        if isinstance(permit, Allowing):
            permit.admit(source.manifest)
        with metering(settings.options.get("progress"), "loading") as meter:
            options = Options(permit, mmap=mmap, verify=settings.options.get("verify"), meter=meter)
            builder = devices.builder_with_tensors(source, options, map_location)
            (state,) = builder.build([source.manifest.root])
        if Opaque in map(type, builder.values.values()):
            name = quote(builder.opaque_names(source.manifest.root)[0])
            raise UnsupportedError(
                f"{name} cannot be built on this machine, or on that device. tensorkeep.load reads the rest."
            )
        return state

    try:
        return settings.place(location).read(None, build)
    except TensorkeepError as error:
        raise _as_torch_would(error, is_stock) from None


def _as_torch_would(error: TensorkeepError, is_stock: bool) -> BaseException:
    if isinstance(error, CorruptError):
        return (EmptyError if ": the file is empty." in str(error) else DamagedError)(*error.args)
    if isinstance(error, FormatError):
        return StrangeError(*error.args)
    # Callers catch the ImportError of a class that has moved, and a class's own errors.
    return error if is_stock or not isinstance(error, UnsupportedError) else error.__cause__ or error
