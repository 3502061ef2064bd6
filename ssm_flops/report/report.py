"""The result of a count."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from ..core.conventions import KINDS
from ..core.errors import InputError, UnsupportedError

SCHEMA = 1


class Row(NamedTuple):
    """What one operator costs in one module, without that module's children."""

    module: str
    operator: str
    kind: str
    forward: int
    backward: int
    recompute: int
    bytes: int

    @property
    def total(self) -> int:
        return self.forward + self.backward


def rolled_up(own: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Adds each module's amount to its ancestors. Parents come before their children; the root is ``""``."""
    totals = {"": 0}
    for module, amount in own:
        totals[""] += amount
        end = -1
        while module and end < len(module):
            end = f"{module}.".find(".", end + 1)
            totals[module[:end]] = totals.get(module[:end], 0) + amount
    return totals


@dataclass(frozen=True, repr=False)
class Report:
    """All counts are exact ints. The ``by_`` dicts split ``total``, and a module includes its children."""

    name: str
    convention: str
    scan: str
    causal: str
    input: Mapping[str, Any]
    rows: tuple[Row, ...]
    params_by_module: Mapping[str, int]
    unsupported: dict[str, int] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    state_bytes: int | None = None  # held between tokens, when decoding

    @property
    def unit(self) -> str:
        return "multiply-adds" if self.convention == "fvcore" else "FLOPs"

    @property
    def total(self) -> int:
        return self.forward + self.backward

    @cached_property
    def forward(self) -> int:
        return sum(row.forward for row in self.rows)

    @cached_property
    def backward(self) -> int:
        return sum(row.backward for row in self.rows)

    @cached_property
    def recompute(self) -> int:
        """Work that the backward pass does again. It is not in ``total``."""
        return sum(row.recompute for row in self.rows)

    @cached_property
    def bytes(self) -> int:
        """A lower bound on memory traffic: each op reads its inputs and writes its outputs once."""
        return sum(row.bytes for row in self.rows)

    @property
    def params(self) -> int:
        return self.params_by_module.get("", 0)

    @cached_property
    def by_module(self) -> dict[str, int]:
        return self._by_module(lambda row: row.total)

    @cached_property
    def backward_by_module(self) -> dict[str, int]:
        return self._by_module(lambda row: row.backward)

    @cached_property
    def bytes_by_module(self) -> dict[str, int]:
        return self._by_module(lambda row: row.bytes)

    @cached_property
    def by_operator(self) -> dict[str, int]:
        return _summed((row.operator, row.total) for row in self.rows)

    @cached_property
    def bytes_by_operator(self) -> dict[str, int]:
        return _summed((row.operator, row.bytes) for row in self.rows)

    @cached_property
    def by_kind(self) -> dict[str, int]:
        return {**dict.fromkeys(KINDS, 0), **_summed((row.kind, row.total) for row in self.rows)}

    def _by_module(self, amount: Callable[[Row], int]) -> dict[str, int]:
        own = Counter(dict.fromkeys(self.params_by_module, 0))
        for row in self.rows:
            own[row.module] += amount(row)
        return rolled_up(own.items())

    def require_complete(self) -> Report:
        require_nothing_in(self.unsupported)
        return self

    def to_dict(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "rows"}
        derived = {name: getattr(self, name) for name in _DERIVED.split()}
        return {"schema": SCHEMA, **derived, **stored, "rows": [row._asdict() for row in self.rows]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Opens what ``to_dict`` or ``--format json`` wrote."""
        if data.get("schema") != SCHEMA:
            raise InputError(f"this release opens reports of schema {SCHEMA}, not {data.get('schema')!r}")
        try:
            # A field that was added after the report was stored keeps its default.
            stored = {each.name: data[each.name] for each in fields(cls) if each.name in data}
            missing = [name for name in _IN_EVERY_RELEASE if name not in stored]
            if missing:
                raise KeyError(missing[0])
            return cls(**{**stored, "rows": tuple(Row(**row) for row in data["rows"])})
        except (KeyError, TypeError) as error:
            raise InputError(f"not a whole report: {error}") from error

    def render(self, format: str = "text", depth: int = 3) -> str:
        """As ``text``, ``json``, ``csv``, ``markdown``, ``latex`` or ``html``, with modules down to ``depth``."""
        from .layout import report_document

        return json.dumps(self.to_dict()) if format == "json" else report_document(self, depth, format).render(format)

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return self.render("html")


_IN_EVERY_RELEASE = ("rows", "unsupported", "assumptions")  # without them a count would pass for complete
_DERIVED = """unit total forward backward recompute params bytes by_kind by_operator by_module backward_by_module
    bytes_by_operator bytes_by_module"""


def tallied(unsupported: Mapping[str, int]) -> list[str]:
    return [f"{name} ({count}×)" for name, count in unsupported.items()]


def require_nothing_in(unsupported: Mapping[str, int]) -> None:
    if unsupported:
        raise UnsupportedError(f"strict: no rule counts {', '.join(tallied(unsupported))}")


def _summed(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for name, amount in amounts:
        totals[name] += amount
    return {name: total for name, total in totals.most_common() if total}
