"""What a count costs beside the model itself: large attributes, the command's start, and further sources."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import ssm_flops

FACTORY = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8)
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Softmax(-1))
"""


def best(run: Callable[[], object], repeats: int = 5) -> float:
    return min(timeit.repeat(run, number=1, repeat=repeats))


def records() -> None:
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), torch.ones(8)
    without = best(lambda: ssm_flops.analyze(model, x), 200)
    model.records = [{"index": index, "label": [0]} for index in range(500_000)]
    ratio = best(lambda: ssm_flops.analyze(model, x), 200) / without
    print(f"20 layers that hold 500,000 records, over the same without: {ratio:.2f}")


def commands() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources = [f"net{index}.py:build" for index in range(4)]
        for source in sources:
            Path(folder, source.partition(":")[0]).write_text(FACTORY)

        def python(*words: str) -> float:
            return best(lambda: subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True))

        torch_alone = python("-c", "import torch")
        one, four = (python("-m", "ssm_flops", "compare", *sources[:count]) for count in (1, 4))
        whole = python("-m", "ssm_flops", "count", sources[0])
        print(f"count on a small factory, over importing torch: {whole / torch_alone:.2f}")
        print(f"three more factories in compare, over importing torch: {(four - one) / torch_alone:.2f}")


if __name__ == "__main__":
    records()
    commands()
