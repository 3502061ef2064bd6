"""``FlopCounter``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..capture.interception import intercepting
from ..core import Options
from ..core.errors import InputError
from ..report import Ledger, Report
from .recorder import Recorder
from .rules import ExtraRules, Rule
from .scopes import Modules


class FlopCounter:
    """Counts whatever runs inside it, and changes no result. Totals add up over uses, until ``reset()``.

    >>> with FlopCounter(model, convention="torch") as counter:
    ...     model(x).sum().backward()
    >>> counter.total, counter.report.backward

    Modules are named as ``model`` names them; without it, the first module that is called is the model.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        convention: str = "fvcore",
        scan: str = "parallel",
        causal: str = "dense",
        extra_rules: Mapping[Any, Rule | str | None] | None = None,
        extra_ignore_modules: Iterable[Any] = (),
        strict: bool = False,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise InputError(f"expected a torch.nn.Module or None, but got {type(model).__name__}")
        modules = Modules(model, extra_ignore_modules)
        self._recorder = Recorder(Options(convention, scan, causal), modules, ExtraRules(extra_rules), None)
        self._model, self._strict = model, strict
        self._active: ExitStack | None = None

    def __enter__(self) -> FlopCounter:
        if self._active:
            raise InputError("this FlopCounter is already counting; make a second one to count a part")
        with ExitStack() as stack:
            stack.enter_context(intercepting(self._model))
            stack.enter_context(self._recorder.recording())
            self._active = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        active, self._active = self._active, None
        if active:
            active.close()
        if self._strict and kind is None:
            self.report.require_complete()

    def reset(self) -> None:
        self._recorder.ledger = Ledger(self._recorder.options)

    @property
    def report(self) -> Report:
        modules = self._recorder.modules
        return self._recorder.ledger.report(modules.name, {}, modules.parameters.items())

    @property
    def total(self) -> int:
        return self.report.total

    @property
    def by_module(self) -> dict[str, int]:
        return self.report.by_module

    @property
    def by_operator(self) -> dict[str, int]:
        return self.report.by_operator

    def __repr__(self) -> str:
        return repr(self.report)
