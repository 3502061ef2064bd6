"""``analyze()``."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..capture.interception import intercepting
from ..core import Options
from ..core.errors import InputError
from ..report import Report
from ..runtime import internals
from ..runtime.patches import Patches
from ..shapes import specs
from ..shapes.shape_mode import ShapeMode, current_shape_mode
from ..standins.block import gpu_stood_in
from .borrowing import borrowed
from .leftovers import constants_made_real
from .recorder import Recorder
from .rules import ExtraRules, Rule
from .scopes import Modules


def analyze(
    model: nn.Module,
    inputs: Any = None,
    *,
    input_shape: Sequence[int] | None = None,
    convention: str = "fvcore",
    scan: str = "parallel",
    causal: str = "dense",
    backward: bool = False,
    strict: bool = False,
    real: bool = False,
    extra_rules: Mapping[Any, Rule | str | None] | None = None,
    extra_ignore_modules: Iterable[Any] = (),
) -> Report:
    """Count one pass of ``model``, in the mode that it is in, on shapes alone. The model is left as it was.

    >>> analyze(model, torch.randn(1, 3, 224, 224)).total

    ``inputs`` is a tensor, a tuple of arguments or a dict of keyword arguments; ``input_shape`` is that of one sample.
    ``real`` runs the arithmetic on a copy of the weights, for a model whose control flow depends on its activations.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, but got {type(model).__name__}; FlopCounter counts any code")
    if (inputs is None) == (input_shape is None):
        raise InputError("give either `inputs` or `input_shape`")
    count = functools.partial(
        _count, model, inputs, input_shape, Options(convention, scan, causal), ExtraRules(extra_rules), backward, real
    )
    tensors = itertools.chain(model.parameters(), specs.tensors_in(inputs))
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))
    with contextlib.nullcontext() if real or current_shape_mode() else constants_made_real(device):
        try:
            report = count(Modules(model, extra_ignore_modules), weights_learn=backward)
        except RuntimeError as error:
            if backward or "require grad" not in str(error):
                raise
            report = None
        # A forward pass is quicker with frozen weights, but one that takes gradients itself needs them.
        report = report or count(Modules(model, extra_ignore_modules), weights_learn=True)
    return report.require_complete() if strict else report


def _count(
    model: nn.Module,
    inputs: Any,
    input_shape: Sequence[int] | None,
    options: Options,
    rules: ExtraRules,
    backward: bool,
    real: bool,
    modules: Modules,
    *,
    weights_learn: bool,
) -> Report:
    shape_mode = None if real else ShapeMode()
    recorder = Recorder(options, modules, rules, shape_mode)
    copy = functools.partial(_on_shapes, shape_mode) if shape_mode else _real_copy
    grad_mode = backward or torch.is_grad_enabled()  # some layers choose their kernel by it
    with Patches() as stack:
        for context in (internals.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        if shape_mode:
            stack.callback(shape_mode.forget_twins)
        with internals.without_function_modes():
            args, kwargs = _arguments(_sample(model, input_shape, real) if input_shape is not None else inputs)
            given = {"shapes": [list(specs.spec_of(tensor).shape) for tensor in specs.tensors_in((args, kwargs))]}
            stack.enter_context(borrowed(model, (args, kwargs), lambda x: _leaf(x, copy(x), weights_learn)))
            # torch reads the memory of a packed sequence's batch sizes.
            kept = {id(x.batch_sizes) for x in (*args, *kwargs.values()) if isinstance(x, nn.utils.rnn.PackedSequence)}
            args, kwargs = specs.map_tensors(
                (args, kwargs), lambda x: x if id(x) in kept else _leaf(x, copy(x, is_input=True), True)
            )
        stack.enter_context(intercepting(model) if real else gpu_stood_in(model))
        with recorder.recording(), torch.set_grad_enabled(grad_mode):
            output = model(*args, **kwargs)
            if backward:
                _run_backward(output, stack, real)
    return recorder.ledger.report(modules.name, given, modules.parameters.items())


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if type(inputs) is tuple else (inputs,)), {}


def first_layer(model: nn.Module) -> nn.Embedding | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
    kinds = nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    return next((module for module in model.modules() if isinstance(module, kinds)), None)


def _sample(model: nn.Module, shape: Sequence[int], real: bool) -> torch.Tensor:
    if not isinstance(shape, Sequence) or not shape or not all(type(size) is int and size > 0 for size in shape):
        raise InputError(f"input_shape must be positive sizes without the batch, as (3, 224, 224), but is {shape!r}")
    like = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), torch.empty(0))
    if len(shape) == 1 and isinstance(first_layer(model), nn.Embedding):
        return torch.ones(1, *shape, dtype=torch.long, device=like.device if real else "cpu")
    return torch.zeros(1, *shape, dtype=like.dtype, device=like.device if real else internals.META)


def _leaf(original: torch.Tensor, data: torch.Tensor, may_learn: bool) -> torch.Tensor:
    """A leaf of its own, so that no gradient reaches the user's tensor."""
    if not isinstance(original, nn.Parameter):
        return data.requires_grad_(original.requires_grad and may_learn)
    parameter = nn.Parameter(data, original.requires_grad and may_learn)
    vars(parameter).update(vars(original))
    return parameter


def _on_shapes(mode: ShapeMode, tensor: torch.Tensor, is_input: bool = False) -> torch.Tensor:
    """Masks, lengths and ids keep their values. Weights and floating-point inputs are only examples."""
    if tensor.is_meta:
        return tensor.detach()
    if isinstance(tensor, nn.Parameter) or (is_input and tensor.is_floating_point() and not _is_mask(tensor)):
        return torch.empty_like(tensor, device=internals.META)
    return mode.twin(tensor)


def _is_mask(tensor: torch.Tensor) -> bool:
    """Of zeros and one other value, as additive masks and padding masks are."""
    if not tensor.numel() or tensor.is_nested or tensor.layout is not torch.strided:
        return False
    low, high = tensor.aminmax()
    is_additive = bool(high == 0 and low <= specs.MASKED_OUT)
    return is_additive or (tensor.dim() == 2 and bool(high == 1) and bool(((tensor == 0) | (tensor == 1)).all()))


def _real_copy(tensor: torch.Tensor, is_input: bool = False) -> torch.Tensor:
    if tensor.is_meta:
        raise InputError("real=True needs real weights and inputs, but these were made on shapes alone")
    return tensor.detach().clone()  # weights too: some models rescale or clamp theirs as they run


def _run_backward(output: Any, stack: Patches, real: bool) -> None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    roots = [tensor for tensor in specs.tensors_within(output if loss is None else loss) if tensor.requires_grad]
    if not roots:
        raise InputError("backward=True, but no output needs a gradient: every parameter and input is frozen")
    with internals.without_dispatch_modes(), internals.without_function_modes():
        for leaf in _leaves(roots):  # a closure may hold some that are not ours
            if not real and not leaf.is_meta:
                raise InputError(
                    f"a tensor of shape {tuple(leaf.shape)} needs a gradient, but is neither an input nor an attribute "
                    "of a module, so it cannot be followed on shapes alone; use real=True"
                )
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        gradients = [torch.ones_like(root) if real else specs.materialise(specs.spec_of(root)) for root in roots]
    internals.run_backward(roots, gradients)


def _leaves(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    seen, pending = set(), [root.grad_fn for root in roots]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
