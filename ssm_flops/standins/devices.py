"""Makes code that asks for a GPU accept meta tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..runtime import internals
from ..runtime.patches import Patches
from ..shapes.shape_mode import current_shape_mode
from .replacements import REPLACED


class DeviceMode(TorchFunctionMode):
    """Tensors are made as if on the CPU, where ``ShapeMode`` sees them, and claim to be on a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and (device := kwargs.get("device")) is not None and device is not internals.META:
            kwargs = {**kwargs, "device": "cpu"}
        elif func is torch.Tensor.new_tensor:
            kwargs = {**(kwargs or {}), "device": "cpu"}
        if kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        func = REPLACED.get(func, func)
        return func(*args, **kwargs) if kwargs else func(*args)


def install(patches: Patches) -> None:
    def on_shapes(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Other threads keep the original."""
        original = getattr(owner, name)

        def choose(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if current_shape_mode() else original(*args, **kwargs)

        patches.set(owner, name, choose)

    def autocast(original: Any, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    def convert(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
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
    patches.set(*internals.ARGUMENT_CHECKS, False)  # they read values
    on_shapes(torch.cuda.device, "__init__", lambda original, self, device: original(self, -1))
    on_shapes(internals.DeviceContext, "__init__", lambda original, self, device: original(self, "cpu"))
    on_shapes(torch, "set_default_device", lambda original, device: None)
    if not torch.cuda.is_available():
        answers = {"synchronize": None, "set_device": None, "current_device": 0, "get_device_capability": (8, 0)}
        for name, answer in answers.items():
            on_shapes(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
