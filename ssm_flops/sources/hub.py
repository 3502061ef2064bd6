"""A transformers config.json, folder or hub name. Only the config is read."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.files import read_json
from ..core import Request
from ..core.errors import InputError, import_extra
from .decoding import next_token
from .factories import Built
from .live import LiveModel, Sample, users_code


class Transformer(LiveModel):
    def __init__(self, name: str, model: Any) -> None:
        super().__init__(name, model)
        self._config, self._takes = model.config, inspect.signature(model.forward).parameters
        axes = {"input_ids": "seq_len", "pixel_values": "size"}
        if model.main_input_name not in axes:
            raise InputError(f"its input is {model.main_input_name}; write a factory that returns (model, inputs)")
        self.axis = axes[model.main_input_name]

    def sample(self, request: Request) -> Sample:
        return self._image(request, self._config) if self.axis == "size" else self._tokens(request)

    def _image(self, request: Request, config: Any) -> Sample:
        side = getattr(config, "image_size", 224)
        own = (side, side) if isinstance(side, int) else tuple(side)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        size = request.size or own
        inputs: dict[str, Any] = {
            "pixel_values": torch.empty(request.batch, *frames, getattr(config, "num_channels", 3), *size)
        }
        if size != own and "interpolate_pos_encoding" in self._takes:
            inputs["interpolate_pos_encoding"] = True
        return Sample(inputs, {"size": list(size)})

    def _tokens(self, request: Request) -> Sample:
        text = getattr(self._config, "text_config", None) or self._config
        longest = max(getattr(text, "max_position_embeddings", None) or 0, 0)
        length = request.seq_len or min(2048, longest or 2048)
        tokens = torch.ones(request.batch, length, dtype=torch.long)
        inputs: dict[str, Any] = {"input_ids": tokens, **({"use_cache": False} if "use_cache" in self._takes else {})}
        assumptions = []
        if longest and length > longest:
            assumptions.append(f"The model is counted past the {longest:,} positions of its config.")
        if "pixel_values" in self._takes and "return_loss" in self._takes:  # a dual encoder, such as CLIP
            inputs.update(self._image(request, self._config.vision_config).inputs)
            assumptions.append("Each text comes with one image, of the config's size.")
        elif "pixel_values" in self._takes:
            assumptions.append("The input is text only; the vision tower does not run.")
        if request.decode:
            return next_token(self.model, tokens)._replace(assumptions=assumptions)
        if "decoder_input_ids" in self._takes:
            inputs["decoder_input_ids"] = tokens
            assumptions.append("The decoder gets as many tokens as the encoder.")
        logits = request.hidden.get("logits", "all")
        if logits != "all":
            if logits == "none" or "logits_to_keep" not in self._takes:
                raise InputError(f"--logits {logits} does not apply to this model")
            inputs["logits_to_keep"] = 1
        return Sample(inputs, {"seq_len": length}, assumptions)


def open_config(name: str, file: Path | None, trust_remote_code: bool) -> LiveModel:
    """``file`` is None for a hub name."""
    origin = str(file.parent) if file else name.removeprefix("hf:")
    settings = read_json(file or _download_config(origin))
    if "model_type" not in settings and {"d_model", "n_layer"} <= settings.keys():
        with users_code():
            models = importlib.import_module("mamba_ssm.models.mixer_seq_simple")
            return Built(name, models.MambaLMHeadModel(models.MambaConfig(**settings)))
    transformers, kind = import_extra("transformers"), settings.get("model_type")
    if not isinstance(kind, str):
        raise InputError("not a transformers config: it has no model_type")
    remote = settings.get("auto_map")
    if kind not in transformers.CONFIG_MAPPING and not (remote and trust_remote_code):
        advice = "its code comes with it; to run that, pass --trust-remote-code" if remote else "try a newer release"
        raise InputError(f"transformers {transformers.__version__} does not know the model type {kind!r}: {advice}")
    with users_code():
        if remote and trust_remote_code:
            load = importlib.import_module("transformers.dynamic_module_utils").get_class_from_dynamic_module
            own = load(remote["AutoConfig"], origin) if "AutoConfig" in remote else transformers.CONFIG_MAPPING[kind]
            config = own.from_dict(_floats(settings))
            config.name_or_path = origin
            auto = next((auto for auto in remote if auto.startswith("AutoModelFor")), "AutoModel")
            return Transformer(name, getattr(transformers, auto).from_config(config, trust_remote_code=True))
        return Transformer(name, _build(transformers, transformers.CONFIG_MAPPING[kind].from_dict(_floats(settings))))


def _floats(value: Any) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {k: _floats(v) for k, v in value.items()}
    return [_floats(item) for item in value] if isinstance(value, list) else value


def _build(transformers: Any, config: Any) -> Any:
    # A config may name a kernel repository as its attention, which would be downloaded and run.
    config._attn_implementation = None
    for architecture in config.architectures or ():
        kind = getattr(transformers, architecture, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            dtype = getattr(config, "dtype", None) or vars(config).get("torch_dtype")
            return kind(config).to(dtype) if isinstance(dtype, torch.dtype) else kind(config)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (transformers.AutoModelForCausalLM if is_causal and not is_encoder else transformers.AutoModel).from_config(
        config
    )


def _download_config(repository: str) -> Path:
    import_extra("transformers")
    try:
        return Path(importlib.import_module("huggingface_hub").hf_hub_download(repository, "config.json"))
    except Exception as error:  # its errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"no such file, and the hub gave no config.json for that name: {cause}") from error
