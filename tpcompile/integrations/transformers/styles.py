"""The style names in a model's `tp_plan`. Variants differ in collectives, which the compiler chooses."""

from tpcompile.api.styles import STYLES, Style

for _style in ("colwise", "rowwise"):
    for _form in ("{}_rep", "packed_{}", "local_{}", "unit_{}", "embedding_{}"):
        STYLES[_form.format(_style)] = STYLES[_style]
STYLES.update(
    colwise_gather_output=STYLES["colwise"],
    rowwise_split_input=STYLES["rowwise"],
    replicated_with_grad_allreduce=STYLES["replicate"],
    mla_kv_a_proj=STYLES["replicate"],
    grouped_gemm=Style("experts"),
    ep_dispatch_experts=Style("experts"),
)
# These only say where to put a collective.
_HINTS = ("all_reduce", "gather", "local", "local_params")
_EXPERT_HINTS = ("moe_tp_experts", "moe_identity_expert", "ep_router")
STYLES.update(dict.fromkeys(_HINTS + _EXPERT_HINTS, Style(stores_parameters=False)))
