"""From the shapes and scalars that an event recorded to a priced call."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..core import Call, Options, TensorSpec, specs_in
from ..core.errors import InputError, ShapeError
from ..kernels import OPS, Op, dispatched, price
from ..kernels.table import traffic
from .timeline import Signature

_DTYPES = {
    **{"float": "float32", "double": "float64", "half": "float16", "signed char": "int8", "unsigned char": "uint8"},
    **{"short int": "int16", "short": "int16", "int": "int32", "long int": "int64", "long": "int64"},
    **{"long long": "int64", "__int64": "int64", "complex<float>": "complex64", "complex<double>": "complex128"},
}
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList", "Int", "None")
# The profiler leaves out a Function's tuples and dtypes, and closes the gap.
_UNRECORDED = ("window_size", "dt_limit", "dtype")
_LAST_TENSOR, _MOST_TRIES = 14, 5000
_TENSORS_ONLY = "The trace does not say which arguments of {} were None; the dearest reading is counted."
_FROZEN = "A trace does not show frozen weights, so the backward pass of a fused block is counted with none."


class EventCost(NamedTuple):
    op: Op
    dtype: str
    forward: int
    backward: int
    recompute: int
    bytes: int
    assumptions: tuple[str, ...]
    backward_assumptions: tuple[str, ...]
    has_scan: bool


def priced(signature: Signature, options: Options) -> EventCost:
    """Raises ShapeError if no spelling of that name fits."""
    if signature.dims is None or signature.types is None:
        raise InputError("the trace has no shapes; record it with torch.profiler.profile(record_shapes=True)")
    try:
        scalars = itertools.chain(signature.scalars or (), itertools.repeat(""))
        values = [*map(_value, signature.dims, signature.types, scalars)]
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the shapes of {signature.name} are damaged: {signature.dims!r:.100}") from error
    spellings = OPS.get(signature.name) or [op for op in [dispatched(signature.name)] if op]
    errors = []
    for op in sorted(spellings, key=lambda op: len(_recorded(op)) != len(values)):
        try:
            return _priced(op, dict(zip(_recorded(op), values, strict=False)), signature, options)
        except ShapeError as error:
            errors.append(error)
    fits = [fit for op in spellings for fit in _with_gaps(op, values, signature, options)]
    if not fits:
        raise errors[0]
    dearest = max(fits, key=lambda fit: fit.forward)
    return dearest._replace(assumptions=(*dearest.assumptions, _TENSORS_ONLY.format(signature.name)))


def _with_gaps(op: Op, values: list[Any], signature: Signature, options: Options) -> Iterator[EventCost]:
    """Up to 2.2, torch records only a Function's tensors. These are the ways in which they fit its arguments."""
    if not op.is_dispatched and all(isinstance(value, TensorSpec) for value in values):
        for names in itertools.islice(itertools.combinations(op.order[:_LAST_TENSOR], len(values)), _MOST_TRIES):
            with contextlib.suppress(ShapeError):
                yield _priced(op, dict(zip(names, values, strict=True)), signature, options)


def _recorded(op: Op) -> list[str]:
    return [name for name in op.order if op.is_dispatched or name not in _UNRECORDED]


def _priced(op: Op, args: dict[str, Any], signature: Signature, options: Options) -> EventCost:
    call = op.call(args)
    if not signature.scalars and op.kernel.name.startswith("conv"):
        raise ShapeError(f"{op.name}: its strides were not recorded; that takes torch 2.1 or later")
    try:
        call = call._replace(outputs=tuple(specs_in(op.kernel.outputs(call))) if op.kernel.outputs else ())
        parts, assumptions = price(op, call, options)
    except (TypeError, IndexError, KeyError, ZeroDivisionError) as error:
        raise ShapeError(f"{op.name}: the recorded arguments do not fit its rule") from error
    if options.masked and "window_size" in op.order and not op.is_dispatched:
        unseen = "window" if "causal" in args else "window or the causal flag"
        assumptions += (f"The trace does not record the {unseen} of {op.name}, so none is applied.",)
    is_block = not op.is_dispatched and any(part.kind in ("linear", "conv") for part in parts)
    costs = (sum(getattr(part, cost).under(options) for part in parts) for cost in ("forward", "backward", "recompute"))
    forward, backward, recompute = costs
    frozen = (_FROZEN,) if is_block else ()
    has_scan = any(part.kind == "scan" for part in parts)
    return EventCost(op, _dtype(call), forward, backward, recompute, traffic(op, call), assumptions, frozen, has_scan)


def _dtype(call: Call) -> str:
    """That of the operands. A bias comes first in addmm, and a list of tensors records none."""
    operand = call.get("left") or next(specs_in(list(call.args.values())), TensorSpec(()))
    return str(operand.dtype)


def _value(dims: Any, kind: str, scalar: Any) -> Any:
    if kind == "TensorList":
        return tuple(_tensor(shape, "float") for shape in dims)
    if kind not in _NOT_TENSORS:
        return _tensor(dims, kind)
    if isinstance(scalar, str):
        try:
            scalar = ast.literal_eval(scalar)
        except (SyntaxError, ValueError):
            return None
    return tuple(scalar) if isinstance(scalar, list) else scalar


def _tensor(shape: Any, kind: str) -> TensorSpec:
    name = re.sub(r"^(struct )?c10::", "", kind).lower()
    return TensorSpec(tuple(map(int, shape)), _DTYPES.get(name, name), requires_grad=True)
