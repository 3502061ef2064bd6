"""The dispatch mode under which every op makes meta tensors, and no real tensor is written to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..capture.watchers import Job, local
from ..core.errors import SsmFlopsError, UnsupportedError
from ..runtime import internals
from . import meta_ops, specs, values
from .meta_ops import OpInfo

aten = torch.ops.aten
_META, _CPU = internals.META, torch.device("cpu")

HOW_TO_ADD = "Add one with ssm_flops.register_kernel, or name a kernel that it equals in `handlers`."
_EVEN_ROUTING = "Choices made by topk are taken to be spread evenly; with experts of one size the total is the same."
_ONE_DRAW = "The control flow depends on a random number, and one draw of it is counted."


class ShapeMode(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._ops: dict[Any, OpInfo] = {}
        self._twins: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state = internals.tracing_state()
        if state is None:
            return self.run(func, args, kwargs or {})
        with internals.tracing_suspended():
            result = self.run(func, args, kwargs or {})
        if func is aten.convolution.default:
            _trace_convolution(state.graph(), args, result)
        return result

    def info(self, func: Any) -> OpInfo:
        return self._ops.get(func) or self._ops.setdefault(func, meta_ops.info(func))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = self.info(func)
        if op.schema.is_composite:  # only inference mode lets these through whole
            with self:
                return internals.decompose(func, args, kwargs)
        if op.entry and op.entry.kernel.reads and local.trace:
            call = specs.call_of(op.entry, meta_ops.arguments(op, args, kwargs), local.trace.options)
            local.trace.with_lengths.setdefault(op.schema.name, []).append(Job(op.entry, call))
        key, tensors = meta_ops.signed(args, kwargs)
        return self.run_signed(func, op, key, tensors, args, kwargs)

    def run_signed(
        self, func: Any, op: OpInfo, key: Any, tensors: list[torch.Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        for tensor in tensors:
            if not tensor.is_meta:
                return self._run_on_real(func, op, key, tensors, args, kwargs)
        if op.schema.is_view:
            return args[0] if func is aten.lift_fresh.default else func(*args, **kwargs)
        if func is aten.set_.source_Storage_storage_offset and args[1].device != _META:  # torch.load
            args = (args[0], torch.UntypedStorage(args[1].nbytes(), device=_META), *args[2:])
        if "device" in op.schema.arguments and "device" not in op.schema.arguments[: len(args)]:
            kwargs = {**kwargs, "device": _META, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        try:
            result = meta_ops.run(func, op, key, args, kwargs)
        except SsmFlopsError:
            raise
        except (RuntimeError, NotImplementedError) as error:
            if op.needs_values:
                return self._run_on_values(func, op, args, kwargs)
            if isinstance(error, NotImplementedError) or "fake impl" in str(error):
                raise UnsupportedError(f"{op.schema.name} has no rule for its output shapes. {HOW_TO_ADD}") from error
            raise
        _note_values(func, op, tensors, args, kwargs, result)
        return result

    def twin(self, real: torch.Tensor) -> torch.Tensor:
        """The meta tensor that takes a real one's place. Writes go to it, and last until the block ends."""
        if real.is_meta:
            return real
        if real.layout is not torch.strided or real.is_quantized:
            return torch.empty(real.shape, dtype=torch.float32 if real.is_quantized else real.dtype, device=_META)
        key = internals.storage_id(real)
        is_new = key not in self._twins
        if is_new:
            storage = real.untyped_storage()
            self._twins[key] = storage, torch.UntypedStorage(storage.nbytes(), device=_META)
        twin = values.Layout.of(real).over(self._twins[key][1])
        if is_new and not isinstance(real, torch.nn.Parameter):
            values.assign(twin, values.copy_of(real))
        return twin

    def forget_twins(self) -> None:
        self._twins.clear()

    def _run_on_real(
        self, func: Any, op: OpInfo, key: Any, tensors: list[torch.Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if func is aten.lift_fresh.default:  # torch.tensor(...)
            return _with_values(args[0])
        if not op.schema.written and "device" not in op.schema.arguments and all(map(self._is_number, tensors)):
            return func(*args, **kwargs)  # the tracer does its sums on sizes with these
        twin_args, twin_kwargs = specs.map_tensors((args, kwargs), self.twin)
        twins = specs.tensors_in((twin_args, twin_kwargs))
        result = self.run_signed(func, op, key, twins, twin_args, twin_kwargs)
        originals = {id(twin): tensor for twin, tensor in zip(twins, tensors, strict=True)}
        return specs.map_tensors(result, lambda tensor: originals.get(id(tensor), tensor))

    def _is_number(self, tensor: torch.Tensor) -> bool:
        plain = tensor.is_cpu and not tensor.dim() and not tensor.requires_grad
        return plain and internals.storage_id(tensor) not in self._twins

    def _run_on_values(self, func: Any, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an op whose result, or its shape, depends on values."""
        name = "item()" if func is aten._local_scalar_dense.default else op.schema.name
        if func is aten.masked_select.default:
            source, mask = torch.broadcast_tensors(args[0], args[1])
            return self.run(aten.index.Tensor, (source, [self.run(aten.clone.default, (mask,), {})]), {})
        if func is aten.index.Tensor and any(i is not None and i.dtype is torch.bool for i in args[1]):
            indices: list[Any] = []  # only a mask's values are needed, not those of what it picks from
            for index in args[1]:
                is_mask = index is not None and index.dtype is torch.bool
                indices += _with_values(values.read(index, "a mask").nonzero()).unbind(1) if is_mask else [index]
            return self.run(func, (args[0], indices), {})
        real_args, real_kwargs = specs.map_tensors((args, kwargs), lambda tensor: values.read(tensor, name))
        with internals.without_dispatch_modes():
            result = func(*real_args, **real_kwargs)
        return specs.map_tensors(result, _with_values)


def _with_values(real: torch.Tensor) -> torch.Tensor:
    meta = values.Layout.of(real).over(torch.UntypedStorage(real.untyped_storage().nbytes(), device=_META))
    values.assign(meta, values.copy_of(real))
    return meta


def _note_values(func: Any, op: OpInfo, tensors: list[torch.Tensor], args: Any, kwargs: Any, result: Any) -> None:
    """Give the results a recipe if all the inputs have one, and take it from tensors that are overwritten otherwise."""
    inputs = values.sources(tensors)
    name = op.schema.name
    if inputs is None and name.endswith("_like") and "empty" not in name and not op.random:
        fill = 0 if "zeros" in name else 1 if "ones" in name else args[1]
        return _fill(result, fill)
    if inputs is None and name in ("aten::new_zeros", "aten::new_ones", "aten::new_full"):
        return _fill(result, 0 if "zeros" in name else 1 if "ones" in name else args[2])
    if inputs is None and func is aten.topk.default:
        return _spread_evenly(args, result[1])
    if inputs is None and not op.schema.written:
        return None
    replay = _replay(func, args, kwargs)
    if op.schema.written:
        targets = specs.tensors_in([op.named(args, kwargs).get(name) for name in op.schema.written])
        followed = inputs is not None and len(targets) == 1 and not op.random and not op.reshapes
        for target in targets if not op.reshapes or "out" in op.schema.written else ():
            index = next(index for index, tensor in enumerate(tensors) if tensor is target)
            values.assign(target, values.written_by(replay, inputs, index) if inputs and followed else None)
    elif inputs is not None and "empty" not in name:
        for index, output in enumerate(specs.tensors_in(result)):
            drawn = op.random and output.is_floating_point()
            if not drawn or output.numel() == 1:

                def run(real: list[torch.Tensor], index: int = index) -> torch.Tensor:
                    return specs.tensors_in(replay(real))[index]

                assumption = _ONE_DRAW if drawn else ""
                values.assign(output, values.result_of(run, inputs, output, random=op.random, assumption=assumption))
    return None


def _replay(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[list[torch.Tensor]], Any]:
    slot = torch.Tensor  # marks where a tensor goes, without keeping it alive
    on_cpu = {name: _CPU if name == "device" else value for name, value in kwargs.items() if name != "generator"}
    template = specs.map_tensors((args, on_cpu), lambda _: slot)

    def replay(tensors: list[torch.Tensor]) -> Any:
        remaining = iter(tensors)

        def fill(value: Any) -> Any:
            if type(value) in (tuple, list):
                return [fill(item) for item in value]
            return next(remaining) if value is slot else value

        return func(*fill(template[0]), **{name: fill(value) for name, value in template[1].items()})

    return replay


def _fill(output: torch.Tensor, value: Any) -> None:
    shape, dtype = output.shape, output.dtype
    values.assign(output, values.result_of(lambda _: torch.full(shape, value, dtype=dtype), (), output))


def _spread_evenly(args: Any, indices: torch.Tensor) -> None:
    """Lets a mixture of experts run its loop: each token visits k different experts, in turn."""
    axis, shape = args[2] if len(args) > 2 else -1, indices.shape
    choices = args[0].shape[axis] if shape else 1

    def run(_: list[torch.Tensor]) -> torch.Tensor:
        moved = torch.empty(shape, device=_META).movedim(axis, -1)
        return (torch.arange(moved.numel()) % choices).view(moved.shape).movedim(-1, axis)

    values.assign(indices, values.result_of(run, (), indices, assumption=_EVEN_ROUTING))


def _trace_convolution(graph: Any, args: Any, result: torch.Tensor) -> None:
    """The tracer records the ``_convolution`` inside ``convolution``, which no op under a dispatch mode reaches."""
    backend_flags = (False, False, True, True)
    inputs = [
        internals.traced_value(arg) if isinstance(arg, torch.Tensor) else graph.insertConstant(arg)
        for arg in (*args, *backend_flags)
    ]
    node = graph.insertNode(graph.create("aten::_convolution", inputs))
    node.output().inferTypeFrom(result)
    internals.set_traced_value(result, node.output())


def current_shape_mode() -> ShapeMode | None:
    for mode in internals.dispatch_modes():
        found = mode if isinstance(mode, ShapeMode) else getattr(mode, "shape_mode", None)
        if found is not None:
            return found
    return None
