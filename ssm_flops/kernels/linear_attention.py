"""The delta rules and gated linear attention, in flash-linear-attention's and transformers' spellings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core import Call, Dims, Options, Part, TensorSpec
from ..formulas import linear_attention as formulas
from . import packing, parts
from .table import Rule, entry

_CHUNK = 64


def _dims(call: Call) -> Dims:
    length = "{} L" if call.get("head_first") else "L {}"  # early releases put the heads first
    keys, values = length.format("G"), length.format("H")
    dims = Dims(call, q=f"B {keys} N", k=f"B {keys} N", v=f"B {values} P", beta=f"B {values} | B {values} P?")
    dims.bind(g=f"B {values} | B {values} N?")
    dims.divides("G", "H")
    return dims


def _outputs(call: Call) -> Any:
    B, L, H, N, P = _dims(call)["B L H N P"]
    widths = (P, N) if call.get("state_v_first") else (N, P)
    state = TensorSpec((packing.sequences(call, B), H, *widths)) if call.get("output_final_state") else None
    if call.get("return_intermediate_states"):
        return call.tensor("v"), state, call.tensor("v").like(B, -(-L // call.get("chunk_size", _CHUNK)), H, *widths)
    return call.tensor("v"), state


def _rule(name: str, *, delta: bool, chunked: bool) -> Rule:
    def rule(call: Call, options: Options) -> Iterator[Part | str]:
        dims, grad = _dims(call), call.needs_grad()
        B, L, G, H, N, P = dims["B L G H N P"]
        gated = any(call.has(gate) for gate in ("g", "g_gamma", "gk", "gv"))
        if chunked and not options.naive:
            Q = call.integer("chunk_size", _CHUNK)
            lengths, more_chunks = yield from packing.scanned(call, B, L)
            each = [formulas.Terms(state_decay=gated * more_chunks * H * N * P)]
            for length, count in lengths.items():
                terms = formulas.chunked(length, N, P, Q, delta=delta, gated=gated, masked=options.masked)
                each.append(formulas.Terms(*(count * H * term for term in terms)))
        else:
            each = [formulas.recurrent(B * H * L, N, P, delta=delta, gated=gated)]
        # The backward kernels keep no states.
        yield from parts.terms(name, each, grad=grad, redone=("corrections", "chunk_states", "state_decay"))
        if call.get("use_qk_l2norm_in_kernel"):
            yield parts.normalisation(2 * B * L * G * N, 2 * B * L * G, rms=True, weight=False, bias=False)

    return rule


_SHARED: dict[str, Any] = {
    "signature": "q k v",  # and no hallmark: the package has dozens of other recurrences with these arguments
    "aliases": {"query": "q", "key": "k", "value": "v", "offsets": "cu_seqlens"},
    "reads": "cu_seqlens",
    "outputs": _outputs,
}
_STATES = "scale initial_state output_final_state"
_PACKED = "cu_seqlens cu_seqlens_cpu"
_FLAGS = "use_beta_sigmoid_in_kernel allow_neg_eigval"

entry(
    "delta_rule",
    [
        (
            "ChunkGatedDeltaRuleFunction",
            f"q k v g beta {_STATES} state_v_first {_PACKED} chunk_indices use_qk_l2norm_in_kernel use_gate_in_kernel "
            f"A_log dt_bias {_FLAGS} cp_context chunk_size return_intermediate_states disable_recompute use_graph",
        ),
        ("ChunkDeltaRuleFunction", f"q k v beta {_STATES} use_qk_l2norm_in_kernel {_PACKED} chunk_size"),
        ("ChunkGatedDeltaRuleFunction", f"q k v g beta {_STATES} cu_seqlens use_qk_l2norm_in_kernel"),  # fla 0.3
        ("torch_chunk_gated_delta_rule()", "q k v g beta"),
    ],
    **_SHARED,
)(_rule("delta_rule", delta=True, chunked=True))

entry(
    "delta_rule_recurrent",
    [
        (
            "fla.ops.gated_delta_rule/FusedRecurrentFunction",
            f"q k v g gk gv beta A_log dt_bias {_STATES} use_qk_l2norm_in_kernel {_FLAGS} state_v_first cu_seqlens",
        ),
        ("fla.ops.delta_rule/FusedRecurrentFunction", f"q k v beta {_STATES} use_qk_l2norm_in_kernel cu_seqlens"),
        ("torch_recurrent_gated_delta_rule()", "q k v g beta"),
    ],
    **_SHARED,
)(_rule("delta_rule", delta=True, chunked=False))

entry(
    "gla",
    [
        ("ChunkGLAFunction", f"q k v g {_STATES} state_v_first {_PACKED} return_intermediate_states"),
        ("ChunkSimpleGLAFunction", f"q k v g g_gamma {_STATES} state_v_first {_PACKED} chunk_size"),
        ("ChunkGLAFunction", f"q k v g {_STATES} cu_seqlens"),  # fla 0.3
        ("ChunkSimpleGLAFunction", f"q k v g g_gamma {_STATES} cu_seqlens"),
        ("fla.ops.common/FusedChunkFunction", f"q k v g g_gamma {_STATES} cu_seqlens"),
    ],
    **_SHARED,
)(_rule("gla", delta=False, chunked=True))

entry(
    "gla_recurrent",
    [("fla.ops.common/FusedRecurrentFunction", f"q k v g g_gamma gk gv {_STATES} reverse state_v_first cu_seqlens")],
    **_SHARED,
)(_rule("gla", delta=False, chunked=False))
