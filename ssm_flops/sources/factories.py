"""``file.py:factory`` and ``module:factory``."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..core import Request
from ..core.errors import InputError
from ..eager.analysis import first_layer
from ..eager.substitutes import Substitutes
from ..report import Report
from ..runtime.blocks import Block
from ..shapes.shape_mode import ShapeMode
from ..standins import imports
from ..standins.block import shape_only
from ..standins.models import StandIns
from .decoding import next_token
from .live import LiveModel, Sample, users_code
from .process import forget_namesakes
from .settings import Settings


class Built(LiveModel):
    """Its input is told from its first layer, unless the factory or --input-shape gives it."""

    def __init__(self, model: nn.Module, inputs: object = None, shape: Sequence[int] | None = None) -> None:
        super().__init__(model, ("size", "seq_len", "input_shape") if inputs is None else ("size", "seq_len"))
        self._inputs, self._shape, self._first = inputs, shape, first_layer(model)

    def sample(self, request: Request) -> Sample:
        whole = self._whole_input(request)
        if not request.decode:
            return whole
        if "seq_len" not in whole.described:
            raise InputError("--decode needs a language model whose input is set by --seq-len")
        return next_token(self.model, whole.inputs)._replace(assumptions=whole.assumptions)

    def _whole_input(self, request: Request) -> Sample:
        first = self._first
        if self._inputs is not None or self._shape:
            if request.size or request.seq_len or (self._inputs is not None and request.batch != 1):
                raise InputError("the input is already given, by the factory or --input-shape; it cannot be resized")
            return Sample(self._inputs if self._inputs is not None else self._tensor(request, *self._shape or ()), {})
        if first is not None and nn.parameter.is_lazy(first.weight):
            raise InputError("its first layer is lazy, and so does not tell its input; give --input-shape")
        if request.size or (isinstance(first, nn.Conv2d) and not request.seq_len):
            size = request.size or (224, 224)
            channels = first.in_channels if isinstance(first, nn.Conv2d) else 3
            return Sample(self._tensor(request, channels, *size), {"size": list(size)})
        if not isinstance(first, (nn.Embedding, nn.Linear)):
            raise InputError("cannot tell this model's input; give --input-shape, or return (model, inputs)")
        length, width = request.seq_len or 2048, [first.in_features] if isinstance(first, nn.Linear) else []
        assumptions = [f"The input is (batch, length, {size}) (--input-shape)." for size in width]
        return Sample(self._tensor(request, length, *width), {"seq_len": length}, assumptions)

    def _tensor(self, request: Request, *shape: int) -> torch.Tensor:
        if len(shape) == 1 and isinstance(self._first, nn.Embedding):
            return torch.ones(request.batch, *shape, dtype=torch.long)
        return torch.empty(request.batch, *shape, dtype=self._first.weight.dtype if self._first else None)


class UsersModule(Built):
    """A module that the caller holds. Its mode is set, and its cache filled, on a stand-in."""

    def __init__(self, model: nn.Module, shape: Sequence[int] | None) -> None:
        super().__init__(model, None, shape)
        self._original = model

    def count(self, request: Request) -> Report:
        with Block() as patches:
            imports.keep_fallbacks(patches)
            substitutes = Substitutes(ShapeMode(), (), weights_learn=True)
            self.model = StandIns(patches, substitutes, copies_arrays=False).of(self._original)
            return super().count(request)

    def running(self) -> AbstractContextManager[object]:
        return shape_only()


def open_module(model: nn.Module, settings: Settings) -> Built:
    return UsersModule(model, settings.input_shape)


def open_factory(where: str, call: str, settings: Settings) -> Built:
    name, args, kwargs = _parsed(call)
    file = Path(where).expanduser().absolute() if where.endswith(".py") else None
    if file and not file.is_file():
        raise InputError("no such file")
    folders = [*([file.parent, _package_root(file)] if file else []), Path.cwd()]
    forget_namesakes(folders)
    with users_code(folders):
        module = load_file(file) if file else importlib.import_module(where)
        factory: Any = functools.reduce(getattr, name.split("."), module)
        made: Any = factory if isinstance(factory, nn.Module) else factory(*args, **kwargs)
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module or (module, inputs), but gave {type(model).__name__}")
    built = Built(model, inputs, settings.input_shape)
    built.folders = folders
    return built


def _parsed(call: str) -> tuple[str, list[Any], dict[str, Any]]:
    try:
        node = ast.parse(call, mode="eval").body
        if not isinstance(node, ast.Call):
            return call, [], {}
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        return ast.unparse(node.func), [ast.literal_eval(arg) for arg in node.args], keywords
    except (SyntaxError, ValueError) as error:
        raise InputError("a factory's arguments must be Python literals, as in build(768, norm='rms')") from error


def _package_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def load_file(file: Path) -> ModuleType:
    """On its own if it can be: its package's __init__ may need far more than the model does."""
    spec = importlib.util.spec_from_file_location(f"ssm_flops_source_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        if "relative import" not in str(error) or _package_root(file) == file.parent:
            raise
        return importlib.import_module(".".join(file.with_suffix("").relative_to(_package_root(file)).parts))
    return module
