"""What register_into adds to a host's own time, and whether shape_only() depends on the size of the input."""

from __future__ import annotations

import gc
import logging
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from mambapy import mamba as plain_mamba
from mmengine.analysis import FlopAnalyzer
from torch import nn

import ssm_flops


def seconds(run: Callable[[], Any]) -> float:
    gc.collect()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def overhead(host: Any, model: nn.Module, x: torch.Tensor, pairs: int = 40) -> float:
    """The median ratio of back-to-back runs, so that a drift in the machine's speed cancels."""
    ratios = []
    runs = [lambda: host(model, x).total(), lambda: ssm_flops.register_into(host(model, x)).total()]
    for pair in range(pairs):
        order = 1 if pair % 2 else -1  # the second of a pair meets another heap
        plain, registered = [seconds(run) for run in runs[::order]][::order]
        ratios.append(registered / plain)
    return statistics.median(ratios)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    convolutions = [
        layer for _ in range(30) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
    ]
    encoders = [nn.TransformerEncoderLayer(192, 3, 768, batch_first=True) for _ in range(12)]
    models = {
        "30 convolutions at 56×56": (nn.Sequential(*convolutions).eval(), torch.randn(1, 64, 56, 56)),
        "12 encoder layers, 197 tokens": (nn.Sequential(*encoders).eval(), torch.randn(1, 197, 192)),
        "4 layers of mambapy, 256 tokens": (
            plain_mamba.Mamba(plain_mamba.MambaConfig(192, 4)),
            torch.randn(1, 256, 192),
        ),
    }
    for name, (model, x) in models.items():
        for host in (FlopCountAnalysis, FlopAnalyzer):
            print(f"{name}, {host.__name__}: registered / plain = {overhead(host, model, x):.3f}")

    with ssm_flops.shape_only():
        from mamba_ssm import Mamba

        vision = nn.Sequential(nn.Conv2d(3, 768, 16, 16), nn.Flatten(2))
        stack = nn.Sequential(*[Mamba(768) for _ in range(24)])
        vision.register_forward_hook(lambda module, args, tokens: tokens.mT)
        cases = [(f"{length:,} tokens", stack, (1, length, 768)) for length in (2**10, 2**15, 2**20)]
        cases += [(f"{side}×{side}", nn.Sequential(vision, stack), (1, 3, side, side)) for side in (224, 2048, 16384)]
        for name, model, shape in cases:
            x = torch.randn(shape)

            def run(model: nn.Module = model, x: torch.Tensor = x) -> None:
                ssm_flops.register_into(FlopCountAnalysis(model, x)).total()

            best = min(seconds(run) for _ in range(7))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"24 Mamba layers under shape_only(), {name}: {best:.3f} s, peak memory so far {peak:.0f} MB")


if __name__ == "__main__":
    main()
