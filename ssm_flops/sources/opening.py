"""What a SOURCE on the command line stands for."""

from __future__ import annotations

import difflib
import re
from argparse import Namespace
from pathlib import Path
from typing import Protocol

from ..checkpoints.families import Model, UnknownFamilyError
from ..checkpoints.files import SUFFIXES, read_checkpoint, read_json, weight_files
from ..checkpoints.presets import PRESETS, preset
from ..cli.messages import about
from ..core import Request
from ..core.errors import InputError
from ..report import Report

_FACTORY = re.compile(r"(.+?\.py|[\w.]+):([A-Za-z_][\w.]*(?:\(.*)?)", re.DOTALL)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")


class Source(Protocol):
    axis: str  # "size" or "seq_len"; empty where either may do

    def count(self, request: Request) -> Report: ...


def open_source(text: str, flags: Namespace) -> Source:
    path = Path(text).expanduser()
    if not text.startswith("hf:") and (factory := _FACTORY.fullmatch(text)):
        from .factories import open_factory

        return open_factory(text, factory[1], factory[2], flags.input_shape)
    if flags.input_shape:
        raise InputError("--input-shape applies only to a factory; use --size or --seq-len")
    if getattr(flags, "config", None) or (path.suffix == ".py" and path.is_file()):
        return _from_mmengine(text, path, flags)
    if flags.cfg_options or flags.imports:
        raise InputError("--cfg-options and --import apply only to an mmengine config")
    if text and path.exists():
        return _open_path(text, path, flags)
    if text.lower() in PRESETS:
        return Model(text, preset(text.lower()))
    hub_name = _HUB_NAME.fullmatch(text)
    is_file_name = path.suffix in (*SUFFIXES, ".json", ".py") or (hub_name and Path(hub_name[1]).exists())
    if text.startswith("hf:") or (hub_name and not is_file_name):
        return _from_config(text, None, flags)
    close = difflib.get_close_matches(text.lower(), PRESETS, n=1)
    hint = f"did you mean {close[0]}?" if close else "`ssm-flops presets` lists those"
    raise InputError(f"no such file or preset; {hint}")


def _open_path(text: str, path: Path, flags: Namespace) -> Source:
    if path.suffix == ".json" and not path.name.endswith(".index.json"):
        return _from_config(text, path, flags)
    config = (path if path.is_dir() else path.parent) / "config.json"
    kind = read_json(config).get("model_type") if config.is_file() else None
    if path.is_dir() and config.is_file() and not weight_files(path):
        return _from_config(text, config, flags)
    try:
        model = Model(text, read_checkpoint(path))
    except InputError as error:
        # A folder's weights need not have been downloaded. A single file must be what it claims to be.
        if kind in (None, "mamba", "mamba2") or not (path.is_dir() or isinstance(error, UnknownFamilyError)):
            raise
        return _from_config(text, config, flags)
    is_hybrid = model.axis == "seq_len" and kind not in (None, "mamba", "mamba2")  # Nemotron-H has Mamba-2's keys
    return _from_config(text, config, flags) if is_hybrid else model


def _from_config(text: str, file: Path | None, flags: Namespace) -> Source:
    from .hub import open_config

    return open_config(text, file, flags.trust_remote_code)


def _from_mmengine(text: str, path: Path, flags: Namespace) -> Source:
    from .configs import open_mmengine_config

    if not getattr(flags, "config", None):
        return open_mmengine_config(text, path, flags)
    checkpoint = read_checkpoint(path)
    with about(flags.config):
        source = open_mmengine_config(text, Path(flags.config).expanduser(), flags)
    source.check_against(checkpoint)
    return source
