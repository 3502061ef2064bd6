"""A model that is built from its code, and counted by ``analyze()``. All of it runs under ``shape_only()``."""

from __future__ import annotations

import dataclasses
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..core import Request
from ..core.errors import AssumptionWarning, InputError, SsmFlopsError
from ..eager.analysis import analyze
from ..eager.rules import Rules
from ..report import Report
from ..standins.block import shape_only

_PLUMBING = ("/torch/", "/ssm_flops/", "<frozen")


class Sample(NamedTuple):
    inputs: Any
    described: dict[str, Any]
    assumptions: Sequence[str] = ()
    state_bytes: int | None = None


@contextmanager
def users_code(folders: Sequence[Path] = ()) -> Iterator[None]:
    """Whatever it raises becomes one line."""
    path = sys.path[:]
    sys.path[:0] = map(str, folders)
    try:
        with warnings.catch_warnings(), shape_only():
            warnings.simplefilter("ignore")  # deprecations in a model's code would bury the report
            warnings.simplefilter("default", AssumptionWarning)
            yield
    except SsmFlopsError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(_cause(error)) from error
    finally:
        sys.path[:] = path


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, ModuleNotFoundError) and link.name:
            return f"it needs the module {link.name}, which is not installed"
        link = link.__cause__ or link.__context__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in _PLUMBING)]
    place = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own and not isinstance(error, SyntaxError) else ""
    return f"{type(error).__name__}: {str(error)[:600]}{place}"


class LiveModel:
    folders: Sequence[Path] = ()  # where its own imports are looked for
    rules: Rules | None = None

    def __init__(self, model: nn.Module, takes: Iterable[str]) -> None:
        self.model, self.takes = model, set(takes)
        self.not_counted: dict[str, int] = {}

    def sample(self, request: Request) -> Sample:
        raise NotImplementedError

    def running(self) -> AbstractContextManager[object]:
        return users_code(self.folders)

    def count(self, request: Request) -> Report:
        options = dataclasses.asdict(request.options)
        with self.running():
            self.model.train(request.backward)
            sample = self.sample(request)
            report = analyze(self.model, sample.inputs, **options, backward=request.backward, extra_rules=self.rules)
        return dataclasses.replace(
            report,
            input={"batch": request.batch, **sample.described} if sample.described else report.input,
            assumptions=[*sample.assumptions, *report.assumptions],
            unsupported={**self.not_counted, **report.unsupported},
            state_bytes=sample.state_bytes,
        )
