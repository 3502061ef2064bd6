"""What goes to standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from ..report.formats import printable

Job = TypeVar("Job")


def warn_beside_csv(notes: Mapping[str, Sequence[str]], format: str) -> None:
    if format != "csv":
        return
    for title, lines in notes.items():
        for line in lines:
            print(f"{title}: {printable(line)}", file=sys.stderr)


def with_progress(jobs: Sequence[Job]) -> Iterable[Job]:
    if len(jobs) < 2 or not sys.stderr.isatty():
        return jobs
    from rich.console import Console
    from rich.progress import track

    return track(jobs, "Counting", console=Console(stderr=True), transient=True)
