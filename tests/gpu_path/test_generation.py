"""`generate()` on CUDA tensors: a compiled prompt, and one launch of a CUDA graph for each token."""

import warnings

import pytest
import torch

import tpcompile
from tests.stub_gpu.device import activity_of
from tests.support.pool import extended, on_stub, on_stub_as_rank_0_of_8

from .support import SMALL, batch_of, last_kernels, sharded, verdicts


def generate(model, length=20, tokens=6, **how):
    """Returns what the stub saw."""
    prompt, how = batch_of(1, length)["input_ids"], dict(max_new_tokens=tokens, min_new_tokens=tokens) | how
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A split .* runs uncompiled")
        return activity_of(lambda: model.generate(prompt, do_sample=False, **how))


@pytest.mark.quick
@on_stub_as_rank_0_of_8
def test_a_token_is_one_graph_launch():
    model, graphs = sharded().eval(), len(tpcompile.reports())
    with verdicts(lambda workload: getattr(workload, "tokens", getattr(workload, "q_length", 0)) == 1):
        generate(model)
        assert len(tpcompile.reports()) == graphs + 2 and "forward" not in vars(model)
        assert {"attention_decode", "qkv_rope_forward", "swiglu_forward", "skinny_forward"} <= set(
            last_kernels()
        )
        generate(model, length=30)
    short, long = generate(model, length=25), generate(model, length=25, tokens=16)
    assert (short.captures, long.captures) == (0, 0)  # a new request keeps the cache's addresses
    assert (short.graph_launches, long.graph_launches) == (5, 15)
    assert long.kernels == short.kernels  # all the prompt's


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"kernels": "torch", "checks": False}], ids=str)
@on_stub_as_rank_0_of_8
@verdicts(False)
def test_the_steps_of_a_compiled_forward_are_captured_too(options):
    model = sharded(sizes=SMALL).eval()
    forward = model.forward = torch.compile(model.forward, backend="tpcompile", options=options)
    generate(model, cache_implementation="static")
    assert generate(model).graph_launches == 5 and model.forward is forward
    with torch.no_grad():  # the caller's own calls return results that last
        assert activity_of(lambda: [model(batch_of(1, 1)["input_ids"]) for _ in range(3)]).graph_launches == 0


@pytest.mark.extended
@on_stub_as_rank_0_of_8
@verdicts(False)
def test_a_cache_that_is_returned_stays_dynamic_and_compiling_can_be_turned_off():
    model, prompt = sharded(sizes=SMALL).eval(), batch_of(1, 20)["input_ids"]
    output = model.generate(prompt, max_new_tokens=2, return_dict_in_generate=True)
    assert "DynamicCache" in [type(value).__name__ for value in output.values()]
    with pytest.warns(UserWarning, match="runs uncompiled"):
        model.generate(prompt, max_new_tokens=2, disable_compile=True)


@pytest.mark.parametrize("transport", ["peer", extended("process_group")])
@on_stub(2)
@verdicts(False)
def test_ranks_that_share_a_gpu_capture_what_avoids_gloo(transport):
    model = sharded(sizes=SMALL).eval()
    model.forward = torch.compile(model.forward, backend="tpcompile", options={"transport": transport})
    generate(model, tokens=4)
    assert ("all_reduce_norm" in last_kernels()) == (transport == "peer")  # though the norm was declined
    per_token = (generate(model, tokens=8).graph_launches - generate(model, tokens=4).graph_launches) / 4
    assert per_token == (1 if transport == "peer" else 0)
