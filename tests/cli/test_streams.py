import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")


def shell(words, cwd=None):
    return subprocess.run(
        f'"{sys.executable}" -m ssm_flops {words}', shell=True, capture_output=True, text=True, cwd=cwd
    )


@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left on device"), (">&-", "it is closed")])
def test_output_that_cannot_be_written(redirection, cause):
    done = shell(f"presets {redirection}")
    assert (done.returncode, done.stderr) == (2, f"ssm-flops: cannot write the output: {cause}\n")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_messages_that_cannot_be_written_do_not_cost_the_table(redirection, tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\nnet = lambda: nn.Linear(30, 7)")
    done = shell(f"compare net.py:net absent.pth --input-shape 30 --format csv {redirection}", tmp_path)
    assert done.returncode == 2 and ",210," in done.stdout and "ssm-flops:" not in done.stdout
