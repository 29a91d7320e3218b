"""Each rule, under every strategy that random layouts suggest, agrees with the op on full tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.random_layouts import MESHES, layouts
from tpcompile.compat import ATTENTION_OPS
from tpcompile.experts.ops import EXPERT_OPS
from tpcompile.layout import Axis, Layout, Split
from tpcompile.rules import RULES, Call, Rule, rule_for, run_local
from tpcompile.rules.strategy import choices_for, packed_choices, strategies
from tpcompile.testing.rule_samples import DYNAMIC, SAMPLES
from tpcompile.testing.simulation import World
from tpcompile.testing.validate import LENGTH, check_strategy, dynamic_rule, validate
from tpcompile_cli import main

aten = torch.ops.aten


def test_the_validator_passes_every_rule_and_lists_ops_without_one(capsys):
    assert main(["rules"]) == 0
    printed = capsys.readouterr().out
    assert "0 wrong" in printed
    assert "aten.nonzero.default" in printed
    assert "aten.mm.default" not in printed


@pytest.mark.parametrize(
    "op, planted",
    [
        (aten.cumsum.default, lambda call: Rule.of(call, ["ab"], ["ab"])),
        (aten.exp.default, lambda call: Rule.of(call, ["ab"], ["ab"], linear=[[0]])),
        (aten.mean.default, lambda call: Rule.of(call, ["ab"], [""])),
    ],
    ids=["a scan split along its dimension", "partial sums through exp", "a mean of means"],
)
def test_the_validator_finds_a_wrong_rule(monkeypatch, op, planted):
    (call,) = [make() for name, make in SAMPLES.items() if name.startswith(f"{op}-")]
    assert not validate(call).failures
    monkeypatch.setitem(RULES, op, planted)
    assert validate(call).wrong


def test_every_registered_op_has_a_sample():
    needs_a_gpu = {op for pair in ATTENTION_OPS.items() for op in pair if "cpu" not in str(op)}
    by_name = {op for op in RULES if isinstance(op, str)}  # tested with the library that has them
    sampled = {sample().op for sample in SAMPLES.values()}
    # The experts' ops have fixed layouts, and never run by their rules.
    assert RULES.keys() - by_name - set(EXPERT_OPS) - sampled == needs_a_gpu


def strategy_for(call, layout):
    rule = rule_for(call)
    return list(strategies(rule, choices_for(rule, 0, layout)))[-1]


def test_a_view_keeps_a_split_sequence_split():
    tp, x = Axis("tp", 2), torch.arange(16.0).view(2, 4, 2)
    rows = Layout.of(x.shape, [Split.chunked(1, 4, [tp])])
    strategy = strategy_for(Call(aten.view.default, (x, [4, 4]), {}, x.view(4, 4)), rows)
    world = World([tp])
    assert strategy.operands == (rows,)
    assert world.indices(strategy.results[0], 0, world.ranks[0]).tolist() == [0, 2]


@pytest.mark.parametrize(
    "op, args",
    [
        (aten.add.Tensor, (5,)),
        (torch.ops.prims.convert_element_type.default, (torch.int64,)),
        (torch.ops.prims.convert_element_type.default, (torch.bfloat16,)),
        (aten.div.Tensor, (0,)),
        (aten.relu.default, ()),
    ],
)
def test_terms_do_not_pass_through_what_is_not_linear(op, args):
    x = torch.ones(3)
    partial = Layout.of((3,), partial=[Axis("tp", 2)])
    assert strategy_for(Call(op, (x, *args), {}, op(x, *args)), partial).operands[0].is_replicated


@pytest.mark.parametrize("token", [6, -1])
def test_a_token_outside_a_split_vocabulary_still_fails(token):
    tp, weight = Axis("tp", 2), torch.randn(6, 3)
    call = Call(aten.embedding.default, (weight, torch.tensor([token])), {}, torch.empty(1, 3))
    strategy = strategy_for(call, Layout.of((6, 3), [Split.chunked(0, 6, [tp])]))
    for rank in World([tp]).ranks:
        with pytest.raises(IndexError):
            run_local(call.with_operands([weight[:3], call.operands[1]]), rule_for(call), strategy, rank)


@pytest.mark.parametrize("row", [6, -7])
@pytest.mark.parametrize(
    "op, others",
    [
        (aten.gather.default, lambda at: (0, at)),
        (aten.index.Tensor, lambda at: ([at],)),
        (aten.scatter.src, lambda at: (0, at, torch.ones(1))),
        (aten.scatter_add.default, lambda at: (0, at, torch.ones(1))),
        (aten.index_put.default, lambda at: ([at], torch.ones(1), True)),
    ],
    ids=["gather", "index", "scatter", "scatter_add", "index_put"],
)
def test_a_row_that_no_rank_owns_still_fails(op, others, row):
    tp, x = Axis("tp", 2), torch.randn(6)
    call = Call(op, (x, *others(torch.tensor([row]))), {}, op(x, *others(torch.tensor([0]))))
    strategy = strategy_for(call, rows := Layout.of((6,), [Split.chunked(0, 6, [tp])]))
    assert strategy.operands[0] == rows
    for rank in World([tp]).ranks:
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            run_local(call.with_operands([x[:3], *call.operands[1:]]), rule_for(call), strategy, rank)


def test_integers_are_not_divided_by_padding():
    world, x = World([tp := Axis("tp", 2)], {LENGTH: DYNAMIC}), torch.full((DYNAMIC,), 6)
    call = Call(aten.remainder.Tensor, (x, x - 2), {}, x % (x - 2))
    rule = dynamic_rule(call)
    *_, strategy = strategies(
        rule, choices_for(rule, 0, Layout.of((LENGTH,), [Split.chunked(0, LENGTH, [tp])]))
    )
    last = call.with_operands([x[:4], torch.tensor([4, 4, 4, 0])])
    assert run_local(last, rule, strategy, world.ranks[1])[:3].tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data(), dynamic=st.booleans())
def test_rule_agrees_with_the_whole_op(name, data, dynamic):
    torch.manual_seed(0)
    call = SAMPLES[name]()
    rule = dynamic_rule(call) if dynamic else rule_for(call)
    world = World(data.draw(st.sampled_from(MESHES[:5])), {LENGTH: DYNAMIC})
    ports = (*rule.operands, *rule.results)
    numbers = data.draw(st.lists(st.integers(0, len(ports) - 1), min_size=1, max_size=2))
    drawn = {i: data.draw(layouts(ports[i].shape, world.axes, reductions=("sum",))) for i in numbers}
    choices = [choice for i, layout in drawn.items() for choice in choices_for(rule, i, layout)]
    for strategy in strategies(rule, choices + packed_choices(rule, drawn)):
        if strategy.factors.splits or any(layout.partial for layout in strategy.operands):
            check_strategy(call, rule, strategy, world)
