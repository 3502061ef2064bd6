"""Counts many models that have no scan, to show that none is found in them: check_families.py timm|transformers.

It prints each model's total, with anything that was found by dataflow or is not counted. Run it with two releases to
see which totals have moved. timm is not a requirement, and needs a torchvision that matches torch.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator

import ssm_flops

TRANSFORMERS = """albert bart beit bert bloom clip codegen cohere convnext convnextv2 cvt deberta-v2 deit dinov2
    distilbert electra falcon gemma gemma2 gemma3_text glm gpt2 gpt_neo gpt_neox gpt_oss gptj granite levit llama
    longformer mistral mixtral mobilebert mobilenet_v2 mobilevit modernbert mpt olmo2 olmoe opt phi phi3 poolformer pvt
    qwen2 qwen2_moe qwen3 qwen3_moe regnet resnet roberta segformer siglip stablelm starcoder2 swin swinv2 t5 videomae
    vit xlm-roberta xlnet"""

Job = tuple[str, Callable[[], ssm_flops.Report]]


def timm_models() -> Iterator[Job]:
    """The first model of each family."""
    import timm

    def count(name: str) -> ssm_flops.Report:
        with ssm_flops.shape_only():
            model = timm.create_model(name).eval()
        return ssm_flops.analyze(model, input_shape=tuple(model.default_cfg["input_size"]))

    for family in timm.list_modules():
        for name in timm.list_models(module=family)[:1]:
            yield name, lambda name=name: count(name)


def transformers_models() -> Iterator[Job]:
    import json
    import tempfile
    from pathlib import Path

    import transformers.modeling_utils  # noqa: F401  (once, for all the sources' processes)

    def count(kind: str) -> ssm_flops.Report:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps({"model_type": kind}))
            return ssm_flops.count(folder)

    for kind in TRANSFORMERS.split():
        yield kind, lambda kind=kind: count(kind)


def main(library: str) -> None:
    warnings.simplefilter("ignore")
    for name, count in {"timm": timm_models, "transformers": transformers_models}[library]():
        try:
            report = count()
        except Exception as error:
            print(name, "fails:", f"{type(error).__name__}: {error}".splitlines()[0][:150], flush=True)
            continue
        found = {
            key: value for key, value in report.by_operator.items() if key in ("linear_recurrence", "multiply_and_sum")
        }
        kinds = report.by_kind
        print(
            name,
            report.total,
            f"attention={kinds['attention']}",
            f"scan={kinds['scan']}",
            found or "",
            report.unsupported or "",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
