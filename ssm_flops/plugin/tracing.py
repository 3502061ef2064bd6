"""Takes the hosts' trace so that it misses nothing and counts nothing twice."""

from __future__ import annotations

from typing import Any

import torch

from ..capture import composites
from ..capture.interception import intercepting, is_followed
from ..capture.watchers import Trace, setting
from ..runtime import internals
from ..runtime.patches import Patches
from ..shapes import specs
from . import nodes
from .handlers import free_ops
from .hosts import Tracer, remove_scope_hooks

# TorchScript bodies: the hosts skip every prim:: node without a word.
_OPAQUE = ("prim::CallMethod", "prim::If", "prim::Loop", "prim::fork")


_KEEPER = "prim::Print"  # has a side effect, so the tracer keeps whatever it reads
_NO_WORK = frozenset({"prim::Constant", "prim::ListConstruct", "prim::NumToTensor", _KEEPER})


def take_trace(
    tracer: Tracer, trace: Trace, model: torch.nn.Module, inputs: Any, aliases: Any
) -> tuple[Any, list[str]]:
    """The graph, and the name of each of ``trace.jobs``."""
    model = internals.uncompiled(model)
    is_wrapped = isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel))
    root: Any = model.module if is_wrapped else model
    names: list[str] = []

    def finish(module: torch.nn.Module, args: Any, output: Any) -> Any:
        graph = internals.tracing_state().graph()
        kept = {internals.traced_value(mask).unique(): count for mask, count in trace.masks}
        jobs, work = iter(trace.jobs), _keep_work(graph, graph.block(), free_ops())
        for name, calls in trace.with_lengths.items():
            found = [node for node, kind in work if kind == name]
            # Those that ran inside a Function have no node, and then there is no telling which is which.
            for node, job in zip(found, calls, strict=True) if len(found) == len(calls) else ():
                nodes.attach_job(node, job)
        for node, kind in work:
            if kind == "prim::PythonOp" and is_followed(node.pyobj().__self__):
                nodes.attach_job(node, next(jobs))
                names.append(node.pyname())
            elif kind in _OPAQUE:
                trace.launches.append(kind)
            elif kind == f"aten::{composites.ATTENTION}" and kept.get(node.inputsAt(3).unique()) is not None:
                node.i_(nodes.KEPT, kept[node.inputsAt(3).unique()])
        # The hosts reject outputs other than tensors in tuples, lists and dicts.
        return tuple(specs.tensors_within(output)) or torch.zeros(())

    with Patches() as stack:
        if not trace.needs_names:
            stack.set(*internals.VALUE_NAMER, lambda *_: lambda value: "")
        stack.enter_context(intercepting(model))
        stack.enter_context(setting("trace", trace))
        if trace.options.masked:
            stack.enter_context(composites.HOOKS.held())
        stack.callback(root.register_forward_hook(finish).remove)
        try:
            graph = tracer(model, inputs, aliases)
        except BaseException:
            remove_scope_hooks(model)
            raise
    return graph, names


class WorkNodes:
    """What a host is given for a graph. It would visit, and skip, the many nodes that only hold arguments."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def nodes(self) -> list[Any]:
        return [node for node in self._graph.nodes() if node.kind() not in _NO_WORK]


def _nodes_of(block: Any, skip: frozenset[str]) -> list[tuple[Any, str]]:
    """Follows the links, since ``block.nodes()`` ends in a C++ exception that costs more than most blocks' nodes."""
    found, node = [], block.returnNode().prev()
    while (kind := node.kind()) != "prim::Param":
        if kind not in _NO_WORK and kind not in skip:
            found.append((node, kind))
        node = node.prev()
    return found[::-1]


def _keep_work(graph: Any, block: Any, free: frozenset[str]) -> list[tuple[Any, str]]:
    """The nodes that may cost something, in order. The tracer would drop those whose result is unused."""
    found, results = [], []
    for node, kind in _nodes_of(block, skip=free):
        if kind == "prim::TracedModuleForward":
            found += _keep_work(graph, next(node.blocks()), free)
        elif kind == "prim::PythonOp" or kind in _OPAQUE or not kind.startswith("prim::"):
            found.append((node, kind))
            results += [node.outputsAt(0)] if node.outputsSize() else []
    if results:
        graph.create(_KEEPER, results, 0).insertBefore(block.returnNode())
    return found
