"""Lends a model to a pass, and gives it back as it was."""

from __future__ import annotations

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError
from ..runtime import internals
from ..runtime.patches import Patches

Substitute = Callable[[torch.Tensor], torch.Tensor]

_MAPPINGS = {dict, OrderedDict, defaultdict}
_CONTAINERS = {*_MAPPINGS, list, set, deque}
_PLAIN = {bool, int, float, str, type(None), torch.Tensor, nn.Parameter}
_DEEPEST = 6  # a cache object, its list of layers, a layer, its dict of states
_SHARED_WITH_THE_PROCESS = {"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "mmengine"}


class _Snapshot:
    """The contents of the containers and plain objects that a pass can reach, such as caches."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self.opens_modules = False

    def take(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            if id(value) in self._saved:
                return
            self._saved[id(value)] = value, value.copy()
        elif kind is not tuple:
            is_cache = self.opens_modules and isinstance(value, nn.Module)  # as some of transformers' are
            is_data = is_cache or not (callable(value) or isinstance(value, (torch.Tensor, type(sys))))
            if is_data and kind.__module__.partition(".")[0] not in _SHARED_WITH_THE_PROCESS:
                self.take(getattr(value, "__dict__", ()), depth)
            return
        if depth < _DEEPEST:
            for item in value.values() if kind in _MAPPINGS else value:
                if type(item) in _CONTAINERS and not item:
                    self._saved.setdefault(id(item), (item, ()))
                elif type(item) not in _PLAIN:
                    self.take(item, depth + 1)

    def restore(self) -> None:
        for container, before in self._saved.values():
            if container or before:
                container.clear()
                (container.extend if type(container) in (list, deque) else container.update)(before)


@contextmanager
def borrowed(model: nn.Module, inputs: Any, substitute: Substitute) -> Iterator[None]:
    """Inside, the model holds ``substitute(tensor)`` for each parameter and buffer."""
    modules, snapshot = list(model.modules()), _Snapshot()
    for module in modules:
        snapshot.take(vars(module))
    snapshot.opens_modules = True
    snapshot.take(inputs)
    with Patches() as stack:
        stack.callback(snapshot.restore)
        _keep_random_state(stack)
        substitutes: dict[int, torch.Tensor] = {}
        for module in modules:
            attributes = vars(module)
            learned = [(k, v) for k, v in attributes.items() if type(v) is torch.Tensor and v.requires_grad]
            for holder, items in (
                (attributes, learned),
                *((own, own.items()) for own in internals.own_tensors(module)),
            ):
                for name, tensor in items:
                    if tensor is None:
                        continue
                    if nn.parameter.is_lazy(tensor):
                        raise InputError(f"{type(module).__name__} has no shapes yet; run the model once first")
                    if type(holder) not in _MAPPINGS:  # TorchScript keeps them in C++
                        stack.callback(holder.__setitem__, name, tensor)
                    if id(tensor) not in substitutes:
                        substitutes[id(tensor)] = substitute(tensor)
                    holder[name] = substitutes[id(tensor)]
        yield


def _keep_random_state(stack: Patches) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(random.setstate, random.getstate())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    if numpy_random := sys.modules.get("numpy.random"):
        stack.callback(numpy_random.set_state, numpy_random.get_state())
