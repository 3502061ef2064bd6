"""``shape_only()``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..capture import interception
from ..runtime.patches import Patches, SharedPatches
from ..shapes import values
from ..shapes.shape_mode import ShapeMode, current_shape_mode
from . import devices, imports


def _install(patches: Patches) -> None:
    patches.callback(values.forget_dead)
    devices.install(patches)
    imports.install(patches)


_PATCHES = SharedPatches(_install)


@contextmanager
def gpu_stood_in(model: torch.nn.Module | None = None) -> Iterator[None]:
    """All of ``shape_only()`` but the dispatch mode."""
    with _PATCHES.held(), interception.intercepting(model, imports.set_aside_namespaces()), devices.DeviceMode():
        yield


@contextmanager
def shape_only() -> Iterator[None]:
    """Import, build and run GPU-only code with no GPU, compiled kernel, Triton, weight memory or arithmetic.

    >>> with shape_only():
    ...     from mamba_ssm import Mamba
    ...     y = Mamba(768).cuda()(torch.randn(1, 1024, 768).cuda())

    Tensors made inside are meta tensors. Real ones from outside can be read, and keep their values.
    """
    if current_shape_mode():
        yield
        return
    with gpu_stood_in(), ShapeMode():
        yield
