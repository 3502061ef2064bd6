"""A pass may leave a constant in a cache outside the model, such as ``lru_cache``. A real pass must find it real."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..core.errors import AssumptionWarning, NeedsValuesError
from ..runtime import internals
from ..shapes import values


@contextmanager
def constants_made_real(device: torch.device) -> Iterator[None]:
    before, has_finished = values.living(), False
    try:
        yield
        has_finished = True
    finally:
        left = values.living() - before
        for tensor in gc.get_objects() if left else ():
            if type(tensor) is torch.Tensor and tensor.is_meta and internals.storage_id(tensor) in left:
                _make_real(tensor, device, warn=has_finished)  # a traceback keeps every local tensor alive


def _make_real(tensor: torch.Tensor, device: torch.device, *, warn: bool) -> None:
    try:
        with values.assumptions_go_to(lambda sentence: None):
            torch.utils.swap_tensors(tensor, values.read(tensor, "a cache").to(device))
    except (AttributeError, RuntimeError, NeedsValuesError):  # swap_tensors came with torch 2.3
        if not warn:
            return
        warnings.warn(
            f"the model kept a tensor of shape {tuple(tensor.shape)} outside itself, which has no values; "
            "clear that cache before a real run",
            AssumptionWarning,
            stacklevel=2,
        )
