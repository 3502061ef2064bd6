"""The real Python code of flash-attn 2, 3 and 4, through the plugin and analyze()."""

import importlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ssm_flops
from ssm_flops.core import Options
from ssm_flops.core.errors import ShapeError, UnsupportedError
from tests.support import Apply, both, cost, randn, spec

pytestmark = pytest.mark.needs("flash-attn")

PACKAGES = {2: "flash_attn", 3: "hopper.flash_attn_interface", 4: "flash_attn.cute"}
SIDE = st.integers(-1, 6)
LENGTHS = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3)


def kept(queries, keys, causal=False, window=(-1, -1), chunk=0):
    left, right = window[0], 0 if causal else window[1]
    return sum(
        (left < 0 or key >= diagonal - left)
        and (right < 0 or key <= diagonal + right)
        and (not chunk or key // chunk == diagonal // chunk)
        for diagonal in range(keys - queries, keys)
        for key in range(keys)
    )


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.fixture
def flash():
    with ssm_flops.shape_only():
        yield lambda version=2: importlib.import_module(PACKAGES[version])


@pytest.mark.parametrize("version", PACKAGES)
def test_plain(flash, version):
    attend = flash(version).flash_attn_func
    assert both(attend, *randn(*[(1, 64, 12, 64)] * 3)) == 6_291_456
    assert both(attend, *randn(*[(2, 128, 8, 64)] * 3), convention="torch") == 67_108_864
    uneven = randn((1, 4, 1, 8), (1, 10, 1, 8), (1, 10, 1, 16))
    assert both(lambda *qkv: attend(*qkv, causal=True), *uneven, convention="torch", causal="masked") == 1_632
    grouped = randn((1, 8192, 4, 8), (1, 8192, 2, 8), (1, 8192, 2, 8))
    windowed = both(lambda *qkv: attend(*qkv, causal=True, window_size=(127, 0)), *grouped, causal="masked")
    assert windowed == 4 * 1_040_448 * 16


@pytest.mark.parametrize("version", PACKAGES)
@pytest.mark.parametrize("causal", ["dense", "masked"])
def test_packed_sequences(flash, version, causal):
    lengths = dict(cu_seqlens_q=offsets([2, 5]), cu_seqlens_k=offsets([6, 5]), max_seqlen_q=5, max_seqlen_k=6)
    attend = flash(version).flash_attn_varlen_func
    total = both(
        lambda *qkv: attend(*qkv, **lengths, causal=True), *randn((7, 2, 8), (11, 1, 8), (11, 1, 8)), causal=causal
    )
    assert total == 2 * 16 * (11 + 15 if causal == "masked" else 12 + 25)


def test_stacked_forms(flash):
    f, cu = flash(), offsets([2, 4])
    assert both(f.flash_attn_qkvpacked_func, *randn((2, 6, 3, 4, 8))) == 2 * 4 * 36 * 16
    assert both(f.flash_attn_kvpacked_func, *randn((2, 5, 4, 8), (2, 6, 2, 2, 8))) == 2 * 4 * 30 * 16
    assert both(lambda x: f.flash_attn_varlen_qkvpacked_func(x, cu, 4), *randn((6, 3, 4, 8))) == 4 * 20 * 16
    q, kv = randn((6, 4, 8), (6, 2, 4, 8))
    assert both(lambda *x: f.flash_attn_varlen_kvpacked_func(*x, cu, cu, 4, 4), q, kv) == 4 * 20 * 16
    assert both(lambda x: flash(3).flash_attn_qkvpacked_func(x, num_heads_q=4), *randn((1, 6, 8, 8))) == 4 * 36 * 16


@pytest.mark.parametrize("version", [2, 3])
def test_against_a_cache(flash, version):
    attend, (q, cache, new) = flash(version).flash_attn_with_kvcache, randn((2, 1, 4, 8), (3, 100, 2, 8), (2, 1, 2, 8))
    used, rows = torch.tensor([10, 30], dtype=torch.int32), torch.tensor([0, 2], dtype=torch.int32)
    step = both(lambda q: attend(q, cache, cache, new, new, cache_seqlens=used, cache_batch_idx=rows), q)
    assert step == 4 * (11 + 31) * 16
    assert both(lambda q: attend(q, cache[:2], cache[:2], cache_seqlens=7), q) == 4 * 14 * 16
    table = {"block_table" if version == 2 else "page_table": torch.zeros(2, 2, dtype=torch.int32)}
    assert both(lambda q: attend(q, cache, cache, cache_seqlens=used + 100, **table), q) == 4 * 240 * 16


def test_custom_ops(flash):
    flash()
    ops, (q, packed), cu = torch.ops.flash_attn, randn((1, 6, 2, 8), (6, 2, 8)), offsets([2, 4])
    plain = both(
        lambda q: ops._flash_attn_forward(q, q, q, 0.0, 1.0, True, -1, -1, 0.0, None, False), q, causal="masked"
    )
    assert plain == 2 * 21 * 16
    assert both(lambda q: ops._flash_attn_varlen_forward(q, q, q, cu, cu, 6, 6, 0.0, 1.0, False), packed) == 2 * 20 * 16
    with ssm_flops.FlopCounter(strict=True) as counter:
        ops._flash_attn_backward(*[q] * 9, 0.0, 1.0, False, -1, -1, 0.0, None, False)
    assert (counter.total, counter.report.recompute) == (2 * 2 * 36 * 16, 2 * 36 * 8)


def test_training_and_the_packages_own_layer(flash):
    flash()
    from flash_attn.modules.mha import MHA

    layer, x = MHA(32, 4, use_flash_attn=True, rotary_emb_dim=8, causal=True).half(), torch.randn(1, 10, 32).half()
    assert both(layer, x) == 10 * 4 * 32**2 + 100 * 64
    report = ssm_flops.analyze(layer, x.requires_grad_(), backward=True, strict=True)
    assert (report.backward, report.recompute) == (2 * report.forward, 100 * 32)


def test_lengths_that_cannot_be_read_give_a_bound(flash):
    def attend(q):
        cu = q[:4, 0, 0].int()
        return flash().flash_attn_varlen_func(q, q, q, cu, cu, 4, 4)

    report = ssm_flops.analyze(Apply(attend), torch.randn(10, 1, 8))
    assert report.total == (16 + 16 + 4) * 16 and "upper bound" in report.assumptions[0]


def test_contradictions_and_kernels_without_a_rule(flash):
    q, k = randn((1, 4, 3, 8), (1, 4, 2, 8))
    with pytest.raises(ShapeError, match=r"FlashAttnFunc.*`k`.*\(1, 4, 2, 8\).*\(1, 4, 3, 8\)"):
        flash().flash_attn_func(q, k, k)
    with pytest.raises(UnsupportedError, match="register_kernel"):
        flash().flash_attn_interface.flash_attn_gpu.fwd(q, k, k)


@given(LENGTHS, st.booleans(), SIDE, SIDE, st.integers(0, 4))
def test_pairs_against_brute_force(lengths, causal, left, right, chunk):
    queries, keys = zip(*lengths, strict=True)
    q, k = spec(sum(queries), 1, 1), spec(sum(keys), 1, 1)
    args = dict(
        q=q, k=k, v=k, causal=causal, window_size=(left, right), max_seqlen_q=max(queries), max_seqlen_k=max(keys)
    )
    cu = {f"cu_seqlens_{side}": offsets(each).tolist() for side, each in (("q", queries), ("k", keys))}
    read = {name: spec(len(values), values=tuple(values)) for name, values in cu.items()}
    masked = Options(causal="masked")
    right_pairs = sum(kept(*pair, causal, (left, right), chunk) for pair in lengths)
    assert cost("FlashAttnVarlenFunc", masked, **args, **read, attention_chunk=chunk) == 2 * right_pairs
    dense = cost("FlashAttnVarlenFunc", **args, **read)
    assert dense == 2 * sum(a * b for a, b in lengths)
    assert cost("FlashAttnVarlenFunc", **args, **{name: spec(len(values)) for name, values in cu.items()}) >= dense


def test_a_module_that_asks_about_the_gpu_as_it_loads():
    with ssm_flops.shape_only():
        from flash_attn.ops.triton.layer_norm import layer_norm_fn

        norm = Apply(lambda x: layer_norm_fn(x, torch.ones(64), torch.ones(64)))
    report = ssm_flops.analyze(norm, input_shape=(8, 64))
    assert not report.unsupported
    assert report.total == 5 * 8 * 64
