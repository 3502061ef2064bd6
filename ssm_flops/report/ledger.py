"""Where every source of calls books its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ..core import Cost, Options, Part
from .counts import Row, rolled_up
from .report import Report


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2


FORWARD, BACKWARD, RECOMPUTE = Phase
_BYTES, _LEFT_OUT = len(Phase), len(Phase) + 1  # the columns of a row after those of the phases


class Charge(NamedTuple):
    operator: str
    kind: str
    flops: int
    bytes: int = 0
    left_out: int = 0  # the FLOPs of work that is free in the convention

    def refund(self) -> Charge:
        """Takes back the work. The bytes were moved all the same."""
        return Charge(self.operator, self.kind, -self.flops, 0, -self.left_out)


def charges(parts: Sequence[Part], cost: str, options: Options, nbytes: int = 0) -> list[Charge]:
    """One field of each part, under the convention. A fused kernel's parts share its bytes as they share its work."""
    whole = max(sum(part.forward.arithmetic for part in parts), 1)
    shares = [nbytes * part.forward.arithmetic // whole for part in parts[1:]]
    found = []
    for part, share in zip(parts, [nbytes - sum(shares), *shares], strict=False):
        amount: Cost = getattr(part, cost)
        flops = amount.under(options)
        found.append(Charge(part.name, part.kind, flops, share, 0 if flops else amount.arithmetic))
    return found


class Ledger:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.unsupported: Counter[str] = Counter()
        self._assumptions: dict[str, None] = {}
        self._rows: dict[tuple[str, str, str], list[int]] = {}

    def book(self, module: str, phase: Phase, amounts: Iterable[Charge]) -> None:
        for operator, kind, flops, nbytes, left_out in amounts:
            if flops or nbytes or left_out:
                row = self._rows.get((module, operator, kind))
                if row is None:
                    row = self._rows[module, operator, kind] = [0, 0, 0, 0, 0]
                row[phase] += flops
                if phase != RECOMPUTE:
                    row[_BYTES] += nbytes
                    row[_LEFT_OUT] += left_out

    def book_backward(self, module: str, parts: Sequence[Part], nbytes: int) -> None:
        """It reads what the forward pass read and wrote, and writes gradients of the same size."""
        self.book(module, BACKWARD, charges(parts, "backward", self.options, 2 * nbytes))
        self.book(module, RECOMPUTE, charges(parts, "recompute", self.options))

    def assume(self, *sentences: str) -> None:
        self._assumptions.update(dict.fromkeys(sentences))

    @property
    def left_out(self) -> int:
        return sum(row[_LEFT_OUT] for row in self._rows.values())

    def report(self, name: str, input: Mapping[str, Any], own_params: Iterable[tuple[str, int]]) -> Report:
        rows = tuple(Row(*key, *amounts[:_LEFT_OUT]) for key, amounts in self._rows.items() if any(amounts[:_LEFT_OUT]))
        options = self.options.convention, self.options.scan, self.options.causal
        return Report(name, *options, input, rows, rolled_up(own_params), dict(self.unsupported), [*self._assumptions])
