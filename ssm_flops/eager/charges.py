"""What the ops of a live pass cost, remembered by input signature: a model repeats the same few."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..core import Call, Options
from ..kernels import Op, price
from ..kernels.table import is_bookkeeping, traffic
from ..report.ledger import Charge, charges
from ..runtime.containers import tensors_in
from ..shapes import meta_ops, specs
from ..shapes.meta_ops import OpInfo

_MOST_REMEMBERED = 20_000
_PADDED = "Nested tensors are counted as if padded to their longest member."


class Charges(NamedTuple):
    forward: list[Charge]
    recompute: list[Charge]  # of an op that is itself a backward kernel
    assumptions: tuple[str, ...]


_FREE = Charges([], [], ())


class RememberedCharges:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._remembered: dict[Hashable, Charges] = {}

    def of_call(self, op: Op, call: Call) -> Charges:
        parts, assumptions = price(op, call, self._options)
        forward = [charge for charge in charges(parts, "forward", self._options, traffic(op, call)) if any(charge[2:])]
        return Charges(
            forward, charges(parts, "recompute", self._options) if op.kernel.is_backward else [], assumptions
        )

    def of_op(self, func: Any, op: OpInfo, key: Hashable, args: Any, kwargs: Any, result: object) -> Charges | None:
        """None if no rule prices it."""
        if op.entry is None:
            is_free = op.is_pointwise and self._options.convention != "arithmetic"
            return _FREE if is_free or is_bookkeeping(op.schema.name) else None
        found = self._remembered.get((func, key))
        if found is None:
            named = meta_ops.arguments(op, args, kwargs)
            found = self.of_call(op.entry, specs.call_of(op.entry, named, self._options, result))
            kernel = op.entry.kernel
            if not kernel.free and any(tensor.is_nested for tensor in tensors_in(named)):
                return found._replace(assumptions=(*found.assumptions, _PADDED))
            reads_masks = self._options.masked and (kernel.masks or kernel.blocks)
            reads_lengths = any(map(op.entry.call(named).has, kernel.reads))
            if not (op.needs_values or reads_lengths or reads_masks):
                if len(self._remembered) > _MOST_REMEMBERED:
                    self._remembered.clear()
                self._remembered[func, key] = found
        return found
