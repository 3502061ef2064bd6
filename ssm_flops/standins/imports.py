"""Answers imports of GPU-only modules with stand-ins, inside ``shape_only()``.

Stand-ins never enter ``sys.modules``, so torch and transformers, which probe for these packages, are not misled.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
from types import FrameType, ModuleType
from typing import Any

import torch

from ..capture import interception
from ..capture.watchers import local, setting
from ..runtime import internals
from ..runtime.patches import Patches
from ..shapes.shape_mode import current_shape_mode
from . import quirks
from .placeholders import StandInModule, stand_in

STOOD_IN = (
    "triton",
    "selective_scan_cuda",
    "selective_scan_cuda_core",
    "selective_scan_cuda_oflex",
    "selective_scan_cuda_oflex_rh",
    "selective_scan_cuda_ndstate",
    "selective_scan_cuda_nrow",
    "causal_conv1d",
    "causal_conv1d_cuda",
    "flash_attn_2_cuda",
    "flash_attn_3._C",
    "flash_attn_3",
    "flash_attn_3_cuda",
    "xformers._C_flashattention",
    "xformers.flash_attn_3._C",
    "tilelang",
    "cutlass",
    "cuda",
    "quack",
    "tvm_ffi",
    "mmcv._ext",
)
# Once loaded on top of a stand-in these are set aside between blocks, so that `import mamba_ssm` outside is as it was.
_SET_ASIDE = ("mamba_ssm", "causal_conv1d", "flash_attn", "fla", "xformers")
_FOR_ONE_IMPORTER = {"torchvision": "mmpretrain"}  # it loads torchvision for its data pipelines alone
_PROBERS = ("torch", "torchvision", "transformers", "accelerate", "kernels", "ssm_flops")

_set_aside: dict[str, dict[str, ModuleType]] = {}
_on_stand_ins: set[str] = set()


def install(patches: Patches) -> None:
    bootstrap = sys.modules["importlib._bootstrap"]
    find_and_load = getattr(bootstrap, internals.IMPORT_ENTRY)

    def load(name: str, *args: Any) -> Any:
        if name in sys.modules or not (local.importing or current_shape_mode()):
            return find_and_load(name, *args)
        package = name.partition(".")[0]
        if not _bring_back(package) or name not in sys.modules:
            quirks.before_import(patches, name)
            # A module's own constants stay real, since it outlives the block.
            with setting("importing", local.importing + 1), internals.without_dispatch_modes():
                module = _load_or_stand_in(name, lambda: find_and_load(name, *args))
            quirks.after_import(name, module)
        else:
            module = sys.modules[name]
        parent, _, child = name.rpartition(".")
        if isinstance(module, StandInModule) and parent in sys.modules:
            patches.set(sys.modules[parent], child, module)  # for `from package import _C`
        if not local.importing and module is sys.modules.get(name):
            interception.catch_new_code()
        return module

    quirks.install(patches)
    patches.callback(_put_aside)
    patches.set(bootstrap, internals.IMPORT_ENTRY, load)


def _load_or_stand_in(name: str, load: Any) -> Any:
    listed = next((listed for listed in (*STOOD_IN, *_FOR_ONE_IMPORTER) if f"{name}.".startswith(f"{listed}.")), None)
    importers = _importers() if listed else []
    if listed is None or not importers or importers[0] in _PROBERS:
        return load()
    if _FOR_ONE_IMPORTER.get(listed, importers[0]) != importers[0]:
        return load()
    if name != listed and isinstance(importlib.import_module(listed), StandInModule):
        return stand_in(name)
    # Some releases of Triton import without a GPU, and then fail in the first @autotune.
    if listed in sys.modules or listed != "triton" or torch.cuda.is_available():
        try:
            return load()
        except (ImportError, OSError, KeyError):  # the last when its parent is a stand-in
            if listed in sys.modules:
                raise
    _on_stand_ins.update(package for package in importers if package in _SET_ASIDE)
    return stand_in(name)


def _importers() -> list[str]:
    """The packages whose code led to this import, nearest first."""
    packages: list[str] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = frame.f_globals.get("__name__") or "__main__"
        if name != __name__ and "importlib" not in name:
            packages.append(name.partition(".")[0])
        frame = frame.f_back
    return packages


def _put_aside() -> None:
    for package in _on_stand_ins:
        names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
        if package in names:
            _set_aside[package] = {name: sys.modules.pop(name) for name in names}
    _on_stand_ins.clear()


def _bring_back(package: str) -> bool:
    modules = _set_aside.get(package)
    if modules is None or package in sys.modules:
        return False
    spec = importlib.machinery.PathFinder.find_spec(package)
    if spec is not None and spec.origin != modules[package].__file__:
        return False  # the path now leads to a fork
    sys.modules.update(modules)
    _on_stand_ins.add(package)
    return True


def set_aside_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for modules in _set_aside.values() for module in modules.values()]
