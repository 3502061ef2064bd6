"""Makes code that asks for a GPU accept meta tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..runtime import internals
from ..runtime.internals import Arguments, Keywords, Operator
from ..runtime.patches import Patches
from ..shapes.shape_mode import current_shape_mode
from .replacements import REPLACED


class DeviceMode(internals.FunctionMode):
    """Tensors are made as if on the CPU, where ``ShapeMode`` sees them, and claim to be on a GPU."""

    def __torch_function__(
        self, func: Operator, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if kwargs and (device := kwargs.get("device")) is not None and device is not internals.META:
            kwargs = {**kwargs, "device": "cpu"}
        elif func is torch.Tensor.new_tensor:
            kwargs = {**(kwargs or {}), "device": "cpu"}
        if kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        func = REPLACED.get(func, func)
        return func(*args, **kwargs) if kwargs else func(*args)


class _UnlessOnShapes:
    def __init__(self, flag: object) -> None:
        self._flag = flag

    def __bool__(self) -> bool:
        return bool(self._flag) and not current_shape_mode()


def _on_shapes(patches: Patches, owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Calls ``replacement(the original, ...)`` on shapes. Other threads keep the original."""

    def chooser(original: Callable[..., Any]) -> Callable[..., Any]:
        def choose(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if current_shape_mode() else original(*args, **kwargs)

        return choose

    patches.wrap(owner, name, chooser)


def install(patches: Patches) -> None:
    on_shapes = functools.partial(_on_shapes, patches)

    def autocast(
        original: Callable[..., Any], self: torch.autocast, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        original(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    def convert(original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # model.half() on a model with real weights would replace them with meta tensors for good.
        for tensors in internals.own_tensors(module):
            real = {name: tensor for name, tensor in tensors.items() if tensor is not None and not tensor.is_meta}
            patches.callback(tensors.update, real)
            for tensor in real.values():
                if tensor.is_leaf and tensor.grad is not None:
                    patches.callback(setattr, tensor, "grad", tensor.grad)
        return original(module, *args, **kwargs)

    on_shapes(torch.autocast, "__init__", autocast)
    on_shapes(torch.nn.Module, internals.MODULE_CONVERTER, convert)
    unsynchronised = torch.nn.BatchNorm2d.forward
    on_shapes(torch.nn.SyncBatchNorm, "forward", lambda original, self, x: unsynchronised(self, x))
    on_shapes(*internals.CHECKPOINT_DEVICE, lambda original, *args: "cpu")
    patches.wrap(*internals.ARGUMENT_CHECKS, _UnlessOnShapes)  # they read values
    on_shapes(torch.cuda.device, "__init__", lambda original, self, device: original(self, -1))
    if device_context := internals.device_context():
        on_shapes(device_context, "__init__", lambda original, self, device: original(self, "cpu"))
    on_shapes(torch, "set_default_device", lambda original, device: None)
    if not torch.cuda.is_available():
        answers = {"synchronize": None, "set_device": None, "current_device": 0, "get_device_capability": (8, 0)}
        for name, answer in answers.items():
            on_shapes(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
