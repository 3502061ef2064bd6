"""``--decode``: fills a live model's cache with N tokens, and hands back the inputs of the next one."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError
from ..runtime.containers import tensors_anywhere_in
from .live import Sample

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def next_token(model: nn.Module, prompt: torch.Tensor) -> Sample:
    takes, length = inspect.signature(model.forward).parameters, prompt.shape[1]
    inputs: dict[str, Any] = {next(iter(takes)): prompt[:, :1]}
    with torch.no_grad():
        if "inference_params" in takes:  # mamba-ssm
            cache = importlib.import_module("mamba_ssm.utils.generation").InferenceParams(length + 1, len(prompt))
            model(prompt, inference_params=cache)
            cache.seqlen_offset = length
            inputs["inference_params"] = cache
        else:
            name = next((name for name in _CACHE_NAMES if name in takes), None)
            if name is None or "decoder_input_ids" in takes:
                raise InputError("--decode needs a decoder-only model that takes a cache or inference_params")
            output = model(prompt, use_cache=True)
            cache = next((output[key] for key in _CACHE_NAMES if key in output), None)
            if cache is None:
                raise InputError("--decode needs a model that returns its cache, and this one returned none")
            inputs.update({name: cache, "use_cache": True})
            if "cache_position" in takes:
                inputs["cache_position"] = torch.tensor([length])
    return Sample(inputs, {"seq_len": length, "decode": True}, state_bytes=_held(cache))


def _held(cache: object) -> int:
    states = [tensor for tensor in tensors_anywhere_in(cache) if tensor.dim() > 1]  # not counters and positions
    return sum(tensor.numel() * tensor.element_size() for tensor in states)
