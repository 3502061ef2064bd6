"""Every private torch name that the library uses. ``tests/runtime/test_internals.py`` says when one moves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.utils._device
import torch.utils.checkpoint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch, _pytree

from .patches import Patches

_C: Any = torch._C
META = torch.device("meta")  # DeviceMode lets this very object through
_AUTOCAST = _C._dispatch_key_parse("AutocastCPU"), _C._dispatch_key_parse("AutocastCUDA")
_VIEWS = _C._dispatch_key_parse("ADInplaceOrView")
_TRACER = _C._dispatch_key_parse("Tracer")

tracing_state: Callable[[], Any] = _C._get_tracing_state
traced_value: Callable[[torch.Tensor], Any] = _C._get_value_trace
set_traced_value: Callable[[torch.Tensor, Any], None] = _C._set_value_trace
current_node: Callable[[], Any] = _C._current_autograd_node
current_backward_pass: Callable[[], int] = _C._current_graph_task_id
StopRecomputation: type[Exception] = torch.utils.checkpoint._StopRecomputationError
pack_sequences: Any = torch._pack_padded_sequence
unpack_sequences: Any = torch._pad_packed_sequence
fits_nested_tensor: Any = torch._nested_tensor_from_mask_left_aligned
shape_as_tensor: Any = torch._shape_as_tensor
new_graph: Callable[[], Any] = _C.Graph
DeviceContext: Any = torch.utils._device.DeviceContext

FunctionBase: Any = torch.autograd.function._SingleLevelFunction


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports torch._dynamo, which takes seconds


class Schema(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    returns: tuple[str | None, ...]  # the written argument that each result is, if any
    is_view: bool
    is_composite: bool


def schema(op: Any) -> Schema:
    parsed = op._schema
    written = [a for a in parsed.arguments if a.alias_info is not None and a.alias_info.is_write]
    returns = tuple(
        next((a.name for a in written if r.alias_info and a.alias_info.before_set == r.alias_info.before_set), None)
        for r in parsed.returns
    )
    aliases = not written and any(a.alias_info is not None for a in parsed.arguments)
    composite = _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )
    names = tuple(a.name for a in parsed.arguments)
    is_view = aliases or parsed.name == "aten::_unsafe_view"
    return Schema(parsed.name, names, tuple(a.name for a in written), returns, is_view, composite)


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite op's own C++ body. ``op.decompose`` prefers Python rewrites, which are other ops."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def as_outside_the_mode(op: Any, *, views: bool) -> Iterator[None]:
    """A dispatch mode switches off autocast and the tracking of views for the ops inside ``op``, which changes results.

    Autocast stays off if it has a rule of its own for ``op``, as it then does without a mode.
    """
    with _C._RestorePythonTLSSnapshot():
        keys = [key for key in _AUTOCAST if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    keys = [key for key in keys if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)] + [_VIEWS] * views
    with Patches() as stack:
        for key in keys:
            stack.callback(
                _C._dispatch_tls_set_dispatch_key_excluded, key, _C._dispatch_tls_is_dispatch_key_excluded(key)
            )
            _C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


def dispatch_modes() -> list[Any]:
    """Those of this thread, outermost first. Autograd's worker threads inherit them."""
    return [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """torch's own version imports modules, which an import hook cannot afford."""
    popped = [_python_dispatch._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(popped):
            _python_dispatch._push_mode(mode)


def without_function_modes() -> AbstractContextManager[Any]:
    manager: AbstractContextManager[Any] = _C.DisableTorchFunction()
    return manager


@contextmanager
def tracing_suspended() -> Iterator[None]:
    state = tracing_state()
    if state is None:
        yield
        return
    # Inside a dispatch mode the tracer's key is excluded, and torch then refuses to change its state.
    excluded = _C._dispatch_tls_is_dispatch_key_excluded(_TRACER)
    _C._dispatch_tls_set_dispatch_key_excluded(_TRACER, False)
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)
        _C._dispatch_tls_set_dispatch_key_excluded(_TRACER, excluded)


def replace_backward(ctx: Any, backward: Callable[..., Any]) -> None:
    ctx.apply = backward  # what the autograd engine calls on a Function's node


def is_function_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def run_backward(roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
    """``torch.autograd.backward`` leaves the function modes, which a recomputed block needs as its first run did."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


def around_recomputation(patches: Patches, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have each second run of a non-reentrant checkpoint take place inside ``context()``."""
    hook = torch.utils.checkpoint._recomputation_hook
    enter, leave = hook.__enter__, hook.__exit__

    def entering(self: Any) -> None:
        enter(self)
        self.around = context()
        self.around.__enter__()

    def leaving(self: Any, *details: Any) -> None:
        self.around.__exit__(None, None, None)
        leave(self, *details)

    patches.set(hook, "__enter__", entering)
    patches.set(hook, "__exit__", leaving)


def stop_compiling(patches: Patches) -> None:
    """Compiled code passes no op through the dispatcher."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    if getattr(getattr(dynamo, "config", None), "error_on_nested_jit_trace", False):  # or no checkpoint can be traced
        dynamo.config.error_on_nested_jit_trace = False
        patches.callback(setattr, dynamo.config, "error_on_nested_jit_trace", True)
    if dynamo and hasattr(torch.compiler, "set_stance"):
        patches.enter_context(torch.compiler.set_stance("force_eager"))
    elif dynamo:  # before torch 2.6
        set_callback = dynamo.eval_frame.set_eval_frame
        patches.set(dynamo.eval_frame, "set_eval_frame", lambda callback: set_callback(None))


def tensor_id(tensor: torch.Tensor) -> int:
    """Up to torch 2.2, a kernel written in Python gets each tensor in a new Python object."""
    return tensor._cdata


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def weak_storage(tensor: torch.Tensor) -> StorageWeakRef:
    """While it is held, no other storage gets the same ``storage_id``."""
    return StorageWeakRef(tensor.untyped_storage())


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dicts of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def own_modules(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return list(module._modules.items())


def is_replica(module: torch.nn.Module) -> bool:
    """DataParallel's copy of a module, for one GPU's thread."""
    return bool(vars(module).get("_is_replica"))


def leaves(tree: object) -> list[Any]:
    return list(_pytree.tree_flatten(tree)[0])


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner = module._modules["_orig_mod"] if type(module).__name__ == "OptimizedModule" else None
    return module if inner is None else inner


def unregister(library: Any) -> None:
    if hasattr(library, "_destroy"):
        library._destroy()
    library.m = None
    # Up to torch 2.2 only its finaliser does this, and until then the same ops could not be hooked again.
    torch.library._impls.difference_update(library._op_impls)
    library._op_impls.clear()


# What names a traced value after a Python variable, by searching the frame. It takes a twentieth of a trace.
VALUE_NAMER = torch.jit._trace, "_create_interpreter_name_lookup_fn"
CHECKPOINT_DEVICE = torch.utils.checkpoint, "_infer_device_type"  # up to torch 2.2 it must not answer "meta"
ARGUMENT_CHECKS = torch.distributions.Distribution, "_validate_args"
MODULE_CONVERTER = "_apply"  # the method behind Module.to, .half and .cuda
IMPORT_ENTRY = "_find_and_load"  # in importlib._bootstrap: every import of a module that is not loaded yet
