"""Files that are not a whole model."""

import gzip
import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoints.test_families import saved, weights

MAMBA_130M = 274_018_074_624
LORA = {"base_model.model.backbone.layers.0.mixer.in_proj.lora_A.weight": torch.zeros(8, 768)}


def test_a_trace_given_to_count(tmp_path, refused):
    text = json.dumps({"schemaVersion": 1, "traceEvents": []}).encode()
    for name, content in [("a.json", text), ("a.json.gz", gzip.compress(text)), ("a.trace", text)]:
        (tmp_path / name).write_bytes(content)
        assert "ssm-flops profile" in refused("count", tmp_path / name)
    assert "ssm-flops profile" in refused("count", tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(tmp_path, refused):
    dcp.save_state_dict({"weight": torch.zeros(2)}, dcp.FileSystemWriter(tmp_path / "model"), no_dist=True)
    saved(tmp_path, {}, "scheduler.pt")
    for path in (tmp_path, tmp_path / "model", *(tmp_path / "model").iterdir()):
        assert "dcp_to_torch" in refused("count", path)


@pytest.fixture
def step(tmp_path):
    (tmp_path / "latest").write_text("global_step5")
    (tmp_path / "global_step5").mkdir()
    saved(tmp_path / "global_step5", {}, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    return tmp_path / "global_step5"


def test_zero_2_is_read_unless_the_model_is_split(step, counted, refused):
    file = saved(step, {"module": weights("mamba-130m")}, "mp_rank_00_model_states.pt")
    assert [counted(path)["total"] for path in (step.parent, step, file)] == [MAMBA_130M] * 3
    saved(step, {"module": weights("mamba-130m")}, "mp_rank_01_model_states.pt")
    assert all("parallelism" in refused("count", path) for path in (step.parent, step, file))


def test_zero_3(step, refused):
    hollow = {"module": dict.fromkeys(weights("mamba-130m"), torch.zeros(0))}
    file = saved(step, hollow, "zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert all("zero_to_fp32" in refused("count", path) for path in (step.parent, step, file))
    assert "zero_to_fp32" in refused("count", saved(step.parent, hollow))


def test_an_adapter(tmp_path, refused, counted):
    safetensors.torch.save_file(LORA, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    wrapped = {key.replace("in_proj", "in_proj.base_layer"): value for key, value in weights("mamba-130m").items()}
    saved(tmp_path, LORA, "renamed.pt")
    saved(tmp_path, wrapped, "wrapped.pt")
    for path in (tmp_path, *tmp_path.iterdir()):
        assert "merge_and_unload" in refused("count", path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    assert "PEFT adapter" in str(counted(tmp_path, "--seq-len", "4")["unsupported"])


def test_an_adapter_with_a_name_or_beside_the_weights(tmp_path, refused, counted):
    (named := tmp_path / "task").mkdir()
    safetensors.torch.save_file(LORA, named / "adapter_model.safetensors")
    (named / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "merge_and_unload" in refused("count", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    assert "PEFT adapter" in str(counted(tmp_path, "--seq-len", "4")["unsupported"])
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    base = saved(tmp_path, weights("mamba-130m"), "pytorch_model.bin")
    assert counted(base)["total"] == MAMBA_130M and "PEFT adapter" in str(counted(base)["unsupported"])
    assert not counted(saved(tmp_path, weights("mamba-130m"), "merged.pt"))["unsupported"]
    named.rename(tmp_path / "checkpoint-500")
    assert not counted(base)["unsupported"]


def test_a_tuned_prompt(tmp_path, refused):
    tuned = {f"base_model.{key}": value for key, value in weights("mamba-130m").items()}
    tuned["prompt_encoder.default.embedding.weight"] = torch.zeros(20, 768)
    assert "PEFT" in refused("count", saved(tmp_path, tuned))


@pytest.fixture
def three_layers():
    from transformers import MambaConfig, MambaForCausalLM

    return MambaForCausalLM(MambaConfig(vocab_size=8, hidden_size=16, num_hidden_layers=3))


def test_layers_that_were_left_out_as_frozen(three_layers, tmp_path, counted):
    state = three_layers.state_dict(prefix="module.")
    assert not counted(saved(tmp_path, state))["unsupported"]
    for key in [key for key in state if ".layers.0." not in key and ".layers." in key]:
        del state[key]
    lacking = {"the layers whose backbone.layers.*.mixer.in_proj.weight the file lacks": 2}
    assert counted(saved(tmp_path, {"module": state}))["unsupported"] == lacking


def test_keys_that_were_renamed_are_not_taken_for_lost(three_layers, tmp_path, counted):
    state = three_layers.backbone.state_dict()
    for key in list(state):
        state[f"backbone.{key}"] = state.pop(key)
    assert not counted(saved(tmp_path, state))["unsupported"]


def test_fewer_layers_than_the_config_has(three_layers, tmp_path, counted):
    three_layers.config.save_pretrained(tmp_path)
    del three_layers.backbone.layers[2]
    saved(tmp_path, three_layers.state_dict())
    assert counted(tmp_path)["unsupported"] == {"the layers that config.json has and the file lacks": 1}


def test_a_joined_checkpoint_cannot_show_a_tied_head(three_layers, tmp_path, counted):
    state = three_layers.state_dict()
    tied = counted(saved(tmp_path, state))
    joined = counted(saved(tmp_path, {"app": {"model": {key: value.clone() for key, value in state.items()}}}))
    assert (joined["total"], joined["params"]) == (tied["total"], tied["params"] + 8 * 16)
    assert "tied" in str(joined["assumptions"]) and "tied" not in str(tied["assumptions"])
