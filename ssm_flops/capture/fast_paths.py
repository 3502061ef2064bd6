"""Sends transformers 4's mixers down their fused path on shapes. Their slow path is one method with the scan inside."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..runtime.patches import Patches
from ..shapes.shape_mode import current_shape_mode

_KERNELS = """selective_scan_fn mamba_inner_fn selective_state_update mamba_chunk_scan_combined
    mamba_split_conv1d_scan_combined causal_conv1d_fn causal_conv1d_update"""


def take_them(patches: Patches, namespace: Mapping[str, Any], call_stand_in: Callable[..., Any]) -> None:
    module = sys.modules.get(namespace.get("__name__", ""))
    if module is None or not module.__name__.startswith("transformers") or "selective_state_update" not in namespace:
        return
    mixers = [kind for kind in namespace.values() if isinstance(kind, type) and "cuda_kernels_forward" in vars(kind)]
    if not mixers or hasattr(mixers[0].forward, "takes_fast_path"):  # type: ignore[attr-defined]
        return
    stand_ins = {name: functools.partial(call_stand_in, name) for name in _KERNELS.split()}
    for name, stand_in in stand_ins.items():
        if namespace.get(name) is None:
            patches.set(module, name, stand_in)
    if load := namespace.get("_lazy_load_causal_conv1d"):
        pair = stand_ins["causal_conv1d_update"], stand_ins["causal_conv1d_fn"]
        patches.set(module, "_lazy_load_causal_conv1d", lambda: pair if current_shape_mode() else load())
    for mixer in mixers:
        patches.set(mixer, "forward", _fused_on_shapes(mixer))


def _fused_on_shapes(mixer: Any) -> Any:
    own, fused = mixer.forward, mixer.cuda_kernels_forward

    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (fused if current_shape_mode() else own)(*args, **kwargs)

    forward.takes_fast_path = True  # type: ignore[attr-defined]
    return forward
