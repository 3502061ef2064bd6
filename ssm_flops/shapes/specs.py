"""From tensors to ``TensorSpec`` and back."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core import Call, Options, TensorSpec
from ..core.errors import NeedsValuesError
from ..kernels import Op
from ..runtime import internals
from . import values

DTYPE_NAMES = {value: str(value).removeprefix("torch.") for value in vars(torch).values() if type(value) is torch.dtype}
_HOLDERS = (torch.Tensor, Mapping, tuple, list)
MASKED_OUT = -1e4  # additive masks use this or less; a bias such as Swin's -100 is not a mask


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    if tensor.is_nested:  # padded, as an upper bound
        shape = tuple(map(max, zip(*(piece.shape for piece in tensor.unbind()), strict=True)))
        return TensorSpec((tensor.size(0), *shape), DTYPE_NAMES[tensor.dtype])
    return TensorSpec(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype], tensor.requires_grad)


def map_tensors(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if type(value) in (tuple, list, torch.Size):
        return type(value)([map_tensors(item, convert) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[map_tensors(item, convert) for item in value])
    if type(value) is dict:
        return {key: map_tensors(item, convert) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list, dict)):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return []


def tensors_within(output: Any, depth: int = 4) -> list[torch.Tensor]:
    """In a model's output of any kind. Other objects, such as caches, are opened only if nothing else has any."""
    if isinstance(output, torch.Tensor):
        return [output]
    if not depth or callable(output):
        return []
    if isinstance(output, Mapping):
        items = list(output.values())
    elif isinstance(output, (tuple, list)):
        items = list(output)
    elif dataclasses.is_dataclass(output):
        items = [getattr(output, field.name) for field in dataclasses.fields(output)]
    else:
        items = list(getattr(output, "__dict__", {}).values())
    plain = [item for item in items if isinstance(item, _HOLDERS) or dataclasses.is_dataclass(item)]
    for group in (plain, items):
        found = [tensor for item in group for tensor in tensors_within(item, depth - (group is items))]
        if found:
            return found
    return []


def describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return spec_of(value)
    return tuple([describe(item) for item in value]) if isinstance(value, (tuple, list)) else value


def call_of(op: Op, args: Mapping[str, Any], options: Options, outputs: Any = ()) -> Call:
    """The record of a call, with the values of those arguments that its price depends on."""
    call = op.call(args)
    described = {name: describe(value) for name, value in call.args.items()}
    kernel = op.kernel
    for name in kernel.reads + (kernel.masks + kernel.blocks if options.masked else ()):
        tensor = call.args.get(name)
        if isinstance(tensor, torch.Tensor):
            if name in kernel.reads:
                described[name] = described[name]._replace(values=integers_in(tensor))
            else:
                described[name] = described[name]._replace(kept=kept_by(tensor, true_keeps=name in kernel.masks))
    return Call(op.name, described, tuple([spec_of(tensor) for tensor in tensors_in(outputs)]))


def integers_in(tensor: torch.Tensor) -> tuple[int, ...] | None:
    with contextlib.suppress(NeedsValuesError), internals.without_dispatch_modes(), internals.without_function_modes():
        return tuple(values.read(tensor, "a kernel").flatten().tolist())
    return None


def kept_by(mask: torch.Tensor, *, true_keeps: bool = True) -> int | None:
    with contextlib.suppress(NeedsValuesError), internals.without_dispatch_modes(), internals.without_function_modes():
        real = values.read(mask, "attention")
        distinct = real[tuple(slice(None) if step else slice(1) for step in real.stride())]
        keeps = distinct > MASKED_OUT if real.is_floating_point() else distinct.bool() == true_keeps
        return int(keeps.count_nonzero()) * real.numel() // max(distinct.numel(), 1)
    return None


def materialise(outputs: Any) -> Any:
    """Meta tensors for what a kernel's ``outputs`` rule returned."""
    if isinstance(outputs, TensorSpec):
        return torch.empty(outputs.shape, dtype=getattr(torch, outputs.dtype), device=internals.META)
    if not isinstance(outputs, (tuple, list)):
        return outputs
    return getattr(outputs, "_make", tuple)(map(materialise, outputs))
