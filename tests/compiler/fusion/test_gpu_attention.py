"""The attention ops that only a GPU runs, checked on fake tensors and through stand-ins on the CPU."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.checks import check_function, last_report
from tests.support.pool import extended, on_ranks
from tpcompile.api.options import Options
from tpcompile.compat import ATTENTION_OPS, aten
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.layout import Axis, Layout, Split, coordinates
from tpcompile.rules import Call, rule_for, run_local
from tpcompile.rules.strategy import choices_for, strategies
from tpcompile.shards import Rank
from tpcompile_kernels.attention.workloads import AttentionWorkload
from tpcompile_kernels.tuning import Tuner, Verdict

from .gpu_backends import attend, gpu_attention_on_cpu

FORWARDS = {
    "flash": lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True),
    "efficient": lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True),
    "cudnn": lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True),
}


def training_graph(backend):
    def step(*qkv):
        out = FORWARDS[backend](*qkv)[0]
        return torch.autograd.grad(out, qkv, out.detach().sin())

    inputs = [
        torch.empty(2, 6, 40, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)
    ]
    return make_fx(step, {aten.detach.default: aten.alias.default}, "fake")(*inputs)


def attention_nodes(module):
    return [node for node in module.graph.nodes if node.target in (*ATTENTION_OPS, *ATTENTION_OPS.values())]


@pytest.mark.quick
@pytest.mark.parametrize("backend", FORWARDS)
def test_heads_split(backend):
    axis, nodes = Axis("tp", 4), attention_nodes(training_graph(backend))
    assert len(nodes) == 2
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        call = Call(node.target, args, kwargs, node.meta["val"])
        rule, heads = rule_for(call), Layout.of((2, 6, 40, 64), [Split.chunked(1, 6, [axis])])
        *_, strategy = strategies(rule, choices_for(rule, 0, heads))
        assert strategy.operands[:3] == (heads,) * 3
        for rank in map(Rank, coordinates([axis])):
            with call.operands[0].fake_mode:
                shards = [
                    x.new_empty(rank.shape(y)) for x, y in zip(call.operands, strategy.operands, strict=True)
                ]
                results = run_local(call.with_operands(shards), rule, strategy, rank)
            for result, port, layout in zip(results, rule.results, strategy.results, strict=True):
                assert port.dims is None or list(result.shape) == rank.shape(layout)


@pytest.mark.quick
@pytest.mark.parametrize("backend", FORWARDS)
def test_fusion(backend):
    module, runner = training_graph(backend), PipelineRunner(Options(kernels="triton"))
    runner.run_joint(module)
    assert [kernel.name for kernel in runner.result.report().kernels] == [
        "attention_forward",
        "attention_backward",
    ]
    assert not attention_nodes(module)


@pytest.mark.quick
@pytest.mark.parametrize("use", [True, False])
def test_auto_follows_the_tuner(use, monkeypatch):
    asked = []
    monkeypatch.setattr(
        Tuner, "verdict", lambda _, workload: asked.append(workload) or Verdict(use, "planted")
    )
    module, runner = training_graph("cudnn"), PipelineRunner(Options())
    runner.run_joint(module)
    sizes = dict(batch=2, heads=6, kv_heads=6, q_length=40, kv_length=40, head_size=64)
    assert asked == [AttentionWorkload(training=True, causal=True, **sizes)]
    assert len(attention_nodes(module)) == (0 if use else 2)
    assert [note.reason for note in runner.result.report().declined] == ([] if use else ["planted"])


@pytest.mark.parametrize(
    "backend, heads, kv_heads, options",
    [
        ("efficient", 3, 3, {}),
        extended("efficient", 2, 2, {"overlap": "always"}),
        extended("efficient", 2, 2, {"kernels": "triton"}),
        extended("efficient", 3, 3, {"codegen": "inductor"}),
        extended("flash", 1, 1, {}),
        extended("flash", 4, 1, {}),
        extended("cudnn", 4, 2, {"overlap": "always"}),
    ],
    ids=str,
)
@on_ranks(2)
def test_training_with_changing_lengths(backend, heads, kv_heads, options):
    def function(mark, x, bias, query, key, out):
        q, k = ((x @ mark(w, None, "tp")).unflatten(2, (-1, 16)).transpose(1, 2) for w in (query, key))
        mixed = attend(backend, q, k, k.sin(), None if backend == "flash" else bias.detach())
        return mixed.transpose(1, 2).flatten(2) @ mark(out, "tp", None)

    weights = [torch.randn(shape) / 3 for shape in ((8, 16 * heads), (8, 16 * kv_heads), (16 * heads, 8))]
    run = None
    with gpu_attention_on_cpu():
        for length in (5, 7, 37):
            inputs = torch.randn(2, length, 8), torch.randn(2, 1, length, length)
            run = check_function(function, *inputs, *weights, run=run, **options)
    assert not last_report().fallbacks
