"""Who, in this thread, wants to hear about kernel calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core import Call, Options
from ..kernels import Op
from ..runtime import internals
from ..shapes.meta_ops import OpInfo


@dataclass(eq=False)
class Job:
    """A call of a Function or a plain function. ``op`` is None if the table does not know it."""

    op: Op | None = None
    call: Call | None = None


class Watcher(internals.DispatchMode):
    """A dispatch mode that also hears of the calls that dispatch modes never see. Each method calls ``run`` once."""

    options: Options
    forced: Mapping[str, Op]  # the user's own choice of entry, by name
    ruled: frozenset[str]  # what the user's own rules price

    def module(self, module: torch.nn.Module, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def kernel(self, op: Op, call: Call, tensors: Sequence[torch.Tensor], run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def claim(self, job: Job, inputs: Sequence[torch.Tensor], nodes: Sequence[Any]) -> None:
        """The autograd graph between ``inputs`` and ``nodes`` is the backward pass of the kernel that has just run."""
        raise NotImplementedError

    def composite(self, func: Any, op: OpInfo, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def function(self, name: str, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """One that the table does not price."""
        raise NotImplementedError

    def exported(self, tensor: torch.Tensor) -> None:
        """Its values have been handed to NumPy."""
        raise NotImplementedError

    def unknown_launch(self, name: str) -> None:
        raise NotImplementedError


@dataclass
class Trace:
    """What the plugin asks of the jit trace that it is about to take, and learns from it."""

    options: Options
    forced: Mapping[str, Op] = field(default_factory=dict)
    claimed: frozenset[str] = frozenset()  # Functions that the user's own handlers price
    needs_names: bool = True  # pasted handlers read debug names; ours do not
    jobs: list[Job] = field(default_factory=list)  # in the order of their nodes
    launches: list[str] = field(default_factory=list)
    masks: list[tuple[torch.Tensor, int | None]] = field(default_factory=list)
    with_lengths: dict[str, list[Job]] = field(default_factory=dict)  # ops priced by values, which a graph lacks


class _Local(threading.local):
    trace: Trace | None = None
    awaiting_context: Any = None  # a call whose Function gets its ctx in setup_context
    importing = 0
    inside_kernel = 0


local = _Local()


# Told of the modules, and the operands of products, that are used in threads which no counter watches.
on_unwatched: list[Callable[[object], None]] = []


def unwatched(*things: object) -> None:
    for tell in tuple(on_unwatched):
        for thing in things:
            tell(thing)


def watchers() -> list[Watcher]:
    return [mode for mode in internals.dispatch_modes() if isinstance(mode, Watcher)]


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(local, name)
    setattr(local, name, value)
    try:
        yield
    finally:
        setattr(local, name, before)
