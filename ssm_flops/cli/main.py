"""Runs a command. Exit codes: 0 done, 1 something is not counted under --strict, 2 bad input."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from ..checkpoints.presets import PRESETS
from ..core import Options, Request
from ..core.errors import InputError, SsmFlopsError, UnsupportedError
from ..report import Report
from ..report.formats import printable
from ..report.layout import comparison_document, notes
from ..report.report import SCHEMA
from ..sources.opening import Source, open_source
from . import arguments
from .messages import about, warn_beside_csv, with_progress

_FLAGS = {"size": "--size", "seq_len": "--seq-len"}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = arguments.parser().parse_args(argv)
        with contextlib.redirect_stdout(sys.stderr):  # what a model's own code prints must not land in the report
            output = _COMMANDS[flags.command](flags)
    except SsmFlopsError as error:
        print(f"ssm-flops: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 1 if isinstance(error, UnsupportedError) else 2
    except KeyboardInterrupt:
        return 130
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _counted(source: Source, flags: Namespace, size: tuple[int, int] | None, seq_len: int | None) -> Report:
    if 0 in (*(size or ()), seq_len):
        raise InputError("the size or length is 0; it must be at least 1")
    if flags.decode and (size or source.axis == "size"):
        raise InputError("--decode applies only to language models")
    hidden = {name: getattr(flags, name) for name in arguments.HIDDEN if getattr(flags, name) is not None}
    options = Options(flags.convention, flags.scan, flags.causal)
    report = source.count(Request(options, size, seq_len, flags.batch, flags.backward, flags.decode, hidden))
    return report.require_complete() if flags.strict else report


def _check_axes(sources: Sequence[Source], flags: Namespace) -> None:
    for axis, flag in _FLAGS.items():
        if getattr(flags, axis) is not None and not any(source.axis in (axis, "") for source in sources):
            raise InputError(f"{flag} does not apply to this model; use {_FLAGS[sources[0].axis]}")


def _count(flags: Namespace) -> str:
    with about(flags.source):
        source = open_source(flags.source, flags)
        _check_axes([source], flags)
        report = _counted(source, flags, flags.size, flags.seq_len)
    warn_beside_csv(notes([report]), flags.format)
    return report.render(flags.format, flags.depth)


def _compare(flags: Namespace) -> str:
    sources = {}
    for text in flags.sources:
        with about(text):
            sources[text] = open_source(text, flags)
    with about(flags.sources[0]):
        _check_axes(list(sources.values()), flags)
    sizes = [(size, None) for size in flags.size or ()]
    lengths = [(None, length) for group in flags.seq_len or () for length in group]
    jobs = [
        (text, point)
        for text, source in sources.items()
        for point in [*sizes * (source.axis != "seq_len"), *lengths * (source.axis != "size")] or [(None, None)]
    ]
    reports = []
    for text, point in with_progress(jobs):
        with about(text):
            reports.append(dataclasses.replace(_counted(sources[text], flags, *point), name=text))
    if flags.plot:
        from ..report.plots import plot_scaling

        plot_scaling(reports, flags.plot)
    if flags.format == "json":
        return json.dumps({"schema": SCHEMA, "reports": [report.to_dict() for report in reports]})
    warn_beside_csv(notes(reports), flags.format)
    return comparison_document(reports, flags.format).render(flags.format)


def _profile(flags: Namespace) -> str:
    from .profiling import profile  # it loads numpy, which would double the time of a count

    return profile(flags)


_COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "count": _count,
    "compare": _compare,
    "profile": _profile,
    "presets": lambda flags: "\n".join(PRESETS),
}
