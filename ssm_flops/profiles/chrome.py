"""Streams a Chrome trace file, plain or gzipped."""

from __future__ import annotations

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ijson

from ..core.errors import InputError
from .bounds import Bounds
from .timeline import Timeline

_CHUNK = 2**16
_REMEDY = "write one with torch.profiler's export_chrome_trace"


class _Margins:
    """A reader that keeps the start and the end of the file, where the keys other than the events are."""

    def __init__(self, file: Any, on_read: Callable[[], object]) -> None:
        self._on_read = on_read
        self._file, self.head, self._last = file, b"", [b"", b""]
        self._bounds, self.has_ended = Bounds(), False

    def read(self, size: int) -> bytes:
        # The parser starts an open token anew with each chunk. Chunks that double keep that linear.
        chunk: bytes = self._file.read(size and max(size, self._bounds.unbroken))
        self.has_ended = bool(size) and not chunk
        if chunk:
            self._on_read()
            self._bounds.check(chunk)
            self.head, self._last = self.head or chunk, [self._last[1], chunk]
        return chunk

    def value(self, key: str) -> Any:
        for text in (part.decode(errors="replace") for part in (self.head, b"".join(self._last))):
            if found := re.search(rf'"{key}"\s*:\s*', text):
                try:
                    return json.JSONDecoder().raw_decode(text, found.end())[0]
                except (ValueError, RecursionError):
                    continue
        return None


def trace_files(folder: Path) -> list[Path]:
    found = sorted(file for pattern in ("*.json", "*.gz") for file in folder.glob(pattern))
    if not found:
        raise InputError("the folder holds no .json or .gz trace")
    return found


def read_trace(path: Path, tell: Callable[[int], object]) -> Timeline:
    """``tell`` is given the number of bytes of the file that have been read so far."""
    with path.open("rb") as raw:
        is_gzipped = raw.peek(2)[:2] == b"\x1f\x8b"

        def on_read() -> None:
            if raw.seekable():  # a pipe has no position
                tell(raw.tell())

        try:
            return _read(gzip.GzipFile(fileobj=raw) if is_gzipped else raw, on_read)
        except (EOFError, ijson.JSONError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, EOFError) or "premature" in cause or "Incomplete" in cause:
                raise InputError("the trace is cut short; let the export finish, and copy the file again") from error
            raise InputError(f"the trace is damaged ({cause}); export or copy it again") from error


def _read(file: Any, on_read: Callable[[], object]) -> Timeline:
    if file.peek(3)[:3] == codecs.BOM_UTF8:
        file.read(3)
    start = file.peek(4096).lstrip()[:64]
    if not start:
        raise InputError(f"the file is empty; {_REMEDY}")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("the file is a Git LFS pointer, not the trace; run `git lfs pull`")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError("the file is in UTF-16; save the trace as UTF-8")
    if start[:1] not in b"{[":
        raise InputError(f"not a trace: the file is not JSON; {_REMEDY}")
    reader = _Margins(file, on_read)
    prefix = "item" if start[:1] == b"[" else "traceEvents.item"
    try:
        timeline = Timeline().read(ijson.items(reader, prefix, use_float=True, buf_size=_CHUNK))
    except ijson.JSONError as error:
        if reader.has_ended:  # inside a number, the parser calls that malformed
            raise EOFError from error
        raise
    if not timeline.signatures:
        raise InputError(f"not a trace: it has no op or kernel events; {_REMEDY}")
    devices, job = reader.value("deviceProperties"), reader.value("distributedInfo")
    if isinstance(devices, list):
        named = [each for each in devices if isinstance(each, dict) and not isinstance(each.get("id"), (list, dict))]
        timeline.device_names = {each.get("id"): str(each.get("name")) for each in named}
    if isinstance(job, dict) and isinstance(job.get("rank"), int):
        timeline.rank = job["rank"]
        timeline.world_size = job["world_size"] if isinstance(job.get("world_size"), int) else None
    return timeline
