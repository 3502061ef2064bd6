import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ssm_flops
from ssm_flops.core import Options
from ssm_flops.core.errors import InputError, ShapeError
from tests.support import cost, spec

size = st.integers(1, 40)
options = st.builds(
    Options,
    st.sampled_from(["fvcore", "torch"]),
    st.sampled_from(["parallel", "naive"]),
    st.sampled_from(["dense", "masked"]),
)


def scan_args(B=1, D=768, L=256, N=16):
    return dict(u=spec(B, D, L), delta=spec(B, D, L), A=spec(D, N), B=spec(B, N, L), C=spec(B, N, L))


def linear(options, rows, inputs, outputs):
    return cost("aten::linear", options, input=spec(rows, inputs), weight=spec(outputs, inputs))


@given(B=size, L=size, D=size, N=size, R=size, W=size, out=size, options=options)
def test_fused_mamba_is_the_sum_of_its_parts(B, L, D, N, R, W, out, options):
    conv = cost("CausalConv1dFn", options, x=spec(B, D, L), weight=spec(D, W))
    scan = cost("SelectiveScanFn", options, **scan_args(B, D, L, N), D=spec(D), z=spec(B, D, L))
    inner = conv + linear(options, B * L, D, R + 2 * N) + linear(options, B * L, R, D) + scan
    args = dict(xz=spec(B, 2 * D, L), conv1d_weight=spec(D, 1, W), x_proj_weight=spec(R + 2 * N, D))
    args.update(delta_proj_weight=spec(D, R), A=spec(D, N), D=spec(D))
    assert cost("MambaInnerFnNoOutProj", options, **args) == inner
    args.update(out_proj_weight=spec(out, D))
    assert cost("MambaInnerFn", options, **args) == inner + linear(options, B * L, D, out)
    assert cost("BiMambaInnerFn", options, **args, A_b=spec(D, N)) == inner + scan + linear(options, B * L, D, out)


@given(B=size, L=size, G=size, P=size, N=size, Q=size, mlp=st.integers(0, 5), norm=st.booleans(), options=options)
def test_fused_mamba2_is_the_sum_of_its_parts(B, L, G, P, N, Q, mlp, norm, options):
    H, K = 2 * G, 2 * G * P + 2 * G * N
    x, BC, shared = spec(B, L, H, P), spec(B, L, G, N), dict(A=spec(H), D=spec(H), dt_bias=spec(H), chunk_size=Q)
    scan = cost("MambaChunkScanCombinedFn", options, x=x, dt=spec(B, L, H), B=BC, C=BC, z=None if norm else x, **shared)
    conv = cost("CausalConv1dFn", options, x=spec(B, K, L), weight=spec(K, 4))
    shared.update(zxbcdt=spec(B, L, 2 * mlp + H * P + K + H), conv1d_weight=spec(K, 4), headdim=P, ngroups=G)
    shared.update(rmsnorm_weight=spec(H * P) if norm else None, outproj_weight=spec(7, H * P + mlp))
    assert cost("MambaSplitConv1dScanCombinedFn", options, **shared) == conv + scan + linear(
        options, B * L, H * P + mlp, 7
    )


@pytest.mark.parametrize(
    "changed",
    [
        {},
        dict(B=spec(768, 16), C=spec(768, 16)),
        dict(B=spec(1, 4, 16, 256), C=spec(1, 4, 16, 256)),
    ],
)
def test_B_and_C_may_be_constant_or_grouped(changed):
    assert cost("SelectiveScanFn", **{**scan_args(), **changed}) == 9 * 256 * 768 * 16


def test_a_complex_state_costs_four_real_ones():
    changed = dict(A=spec(768, 16, dtype="complex64"), B=spec(1, 16, 512), C=spec(1, 16, 512))
    assert cost("SelectiveScanFn", **{**scan_args(), **changed}) == 4 * 9 * 256 * 768 * 16


def test_naive_and_stateless_scans():
    cells = 256 * 768 * 16
    assert cost("SelectiveScanFn", Options(scan="naive"), **scan_args()) == 3.5 * cells
    assert cost("SelectiveScanFn", Options("torch", "naive"), **scan_args()) == 7 * cells
    assert cost("SelectiveScanStateFn", **{**scan_args(), "C": None}) == 7 * cells


@pytest.mark.parametrize(
    ("name", "shape"), [("A", (512, 16)), ("B", (1, 16, 255)), ("C", (1, 5, 16, 256)), ("D", (767,)), ("z", (768,))]
)
def test_contradictory_shapes_name_the_op_the_argument_and_both_shapes(name, shape):
    with pytest.raises(ShapeError) as raised:
        cost("SelectiveScanFn", **{**scan_args(), name: spec(*shape)})
    for piece in ("SelectiveScanFn", f"`{name}`", str(shape), "(1, 768, 256)"):
        assert piece in str(raised.value)


def test_fused_norms():
    x = dict(x=spec(2, 10, 64))
    assert cost("LayerNormFn", **x, weight=spec(64)) == 5 * 1280
    assert cost("LayerNormFn", **x) == 4 * 1280
    assert cost("LayerNormFn", **x, weight=spec(64), z=x["x"], is_rms_norm=True) == 0
    assert cost("LayerNormLinearFn", **x, norm_weight=spec(64), linear_weight=spec(3, 64)) == 5 * 1280 + 3 * 1280


def test_parts_hold_python_ints():
    assert ssm_flops.Part.product("p", "scan", np.int32(2**30)).forward.torch == 2**31
    with pytest.raises(InputError, match="negative"):
        ssm_flops.Part.flops("p", "scan", -1)
