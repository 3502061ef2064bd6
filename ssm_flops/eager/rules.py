"""``extra_rules``: the user's own prices, which win over the table's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import InputError
from ..kernels import OPS, Op, alias
from ..report.ledger import Charge
from ..runtime import internals
from ..runtime.internals import Arguments, Keywords

UsersRule = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]
Rules = Mapping[Any, UsersRule | str | None]


class ExtraRules:
    """By op name. A rule is a function of (args, kwargs, out), the name of a kernel, or None for no cost."""

    def __init__(self, rules: Rules | None) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise InputError(f"extra_rules must map ops to rules, but is {rules!r}")
        self.functions: dict[str, UsersRule] = {}
        self.kernels: dict[str, Op] = {}
        for op, rule in (rules or {}).items():
            name = _name(op)
            if isinstance(rule, str):
                if not any(known.kernel.name == rule for known in OPS.get(name, ())):
                    self.kernels[name] = alias(name, rule)
            elif rule is None or callable(rule):
                self.functions[name] = rule or (lambda args, kwargs, out: 0)
            else:
                raise InputError(f"the rule of {name} must be a function, a kernel's name or None, but is {rule!r}")

    def charges(self, name: str, args: Arguments, kwargs: Keywords, result: object) -> list[Charge]:
        with internals.without_dispatch_modes():
            count = self.functions[name](tuple(args), dict(kwargs), result)
        if not hasattr(count, "__int__") or count < 0 or count % 1:
            raise InputError(f"the rule of {name} must return a whole number, 0 or more, but gave {count!r}")
        return [(name.removeprefix("aten::"), "other", int(count), 0)]


def _name(op: object) -> str:
    if isinstance(op, type):
        return op.__name__
    if not isinstance(op, str) and not type(op).__name__.endswith(("OpOverload", "OpOverloadPacket")):
        raise InputError(f"extra_rules is keyed by torch.ops entries, Function classes or their names, but has {op!r}")
    namespace, *rest = str(op).removeprefix("prim::PythonOp.").replace("::", ".").split(".")
    return f"{namespace}::{rest[0]}" if rest else namespace
