"""The results of aten ops on meta tensors, remembered by input signature: torch's meta kernels are slow Python."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..core import Options
from ..kernels import Op, dispatched
from ..runtime import internals
from . import specs

_MOST_REMEMBERED = 20_000
_RESIZES = ("aten::resize_", "aten::resize_as_", "aten::set_")
_SHAPED_BY_TABLE = ("conv", "matmul", "addmm", "grouped_mm", "linear", "attention")


class OpInfo(NamedTuple):
    schema: internals.Schema
    entry: Op | None
    reshapes: bool  # in place, or into `out=`
    random: bool
    needs_values: bool
    is_pointwise: bool
    allocates: bool  # without writing

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return {**dict(zip(self.schema.arguments, args, strict=False)), **kwargs}


@functools.cache
def _facts(func: Any) -> tuple[internals.Schema, bool, bool, bool, bool, bool]:
    schema, tags = internals.schema(func), {tag.name for tag in func.tags}
    reshapes = "inplace_view" in tags or schema.name in _RESIZES or "out" in schema.written
    needs_values = bool(tags & {"data_dependent_output", "dynamic_output_shape"})
    allocates = schema.name.startswith(("aten::empty", "aten::new_empty"))
    return schema, reshapes, "nondeterministic_seeded" in tags, needs_values, "pointwise" in tags, allocates


def info(func: Any) -> OpInfo:
    schema, *flags = _facts(func)
    return OpInfo(schema, dispatched(schema.name), *flags)


def signed(args: Any, kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
    """A call's signature, and its tensors."""
    tensors: list[torch.Tensor] = []
    return signature((*args, *kwargs, *kwargs.values()) if kwargs else args, tensors), tensors


def signature(values: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """A hashable form of an op's arguments. The tensors among them are added to ``tensors``."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif kind is list or kind is tuple:
            key.append(signature(value, tensors))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            try:
                key.append((value.shape, value.stride(), value.dtype))
            except RuntimeError:  # nested or sparse: equal to nothing
                key.append(object())
        else:
            key.append((kind, value) if kind is not torch.ScriptObject else kind)  # True, 1 and 1.0 promote differently
    return tuple(key)


class _Fresh(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


_remembered: dict[Any, Any] = {}


def run(func: Any, op: OpInfo, key: Any, args: Any, kwargs: Any) -> Any:
    if op.reshapes:
        return func(*args, **kwargs)
    if op.schema.written and None not in op.schema.returns and op.schema.name.startswith("aten::"):
        results = [op.named(args, kwargs)[name] for name in op.schema.returns if name]
        return results[0] if len(results) == 1 else tuple(results) or None
    key = func, key, torch.get_default_dtype()
    found = _remembered.get(key)
    if type(found) is _Fresh:
        return torch.empty_strided(found.shape, found.stride, dtype=found.dtype, device=internals.META)
    if found is not None:
        return _rebuild(found)
    result = _first_run(func, op, args, kwargs)
    if not op.schema.written:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = specs.map_tensors(result, lambda tensor: _Fresh(tensor.shape, tensor.stride(), tensor.dtype))
    return result


def _rebuild(template: Any) -> Any:
    if type(template) is _Fresh:
        return torch.empty_strided(template.shape, template.stride, dtype=template.dtype, device=internals.META)
    return type(template)(map(_rebuild, template)) if type(template) in (tuple, list) else template


def _first_run(func: Any, op: OpInfo, args: Any, kwargs: Any) -> Any:
    entry = op.entry
    if entry is None or entry.kernel.outputs is None or "_mm" in entry.name.removesuffix("grouped_mm")[5:]:
        return func(*args, **kwargs)
    if entry.name.startswith("aten::") and (entry.kernel.name not in _SHAPED_BY_TABLE or len(op.schema.returns) > 1):
        return func(*args, **kwargs)
    # The table knows these shapes, and does not mind the mixed dtypes that autocast would have settled.
    result = specs.materialise(entry.kernel.outputs(specs.call_of(entry, arguments(op, args, kwargs), Options())))
    if entry.kernel.name == "conv" and any(map(_is_channels_last, args[:2])):
        return torch.empty_like(result, memory_format=torch.channels_last)
    if op.schema.name == "aten::scaled_dot_product_attention" and result.shape == args[0].shape:
        return torch.empty_like(args[0], device=internals.META)  # the fused back ends keep the query's layout
    return result


def arguments(op: OpInfo, args: Any, kwargs: Any) -> dict[str, Any]:
    """By the table's names, which for a custom op or an overload may differ from the schema's."""
    order = op.entry.order if op.entry else ()
    if op.entry and op.entry.kernel.fused and op.schema.name.startswith("aten::"):
        order = ()  # these have the schema's names, and releases have put new arguments between them
    return {**dict(zip(order + op.schema.arguments[len(order) :], args, strict=False)), **kwargs}


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
