import pytest
import torch
from torch.nn import functional as F

from tests.support.checks import last_report
from tests.support.pool import extended
from tpcompile.blockwise.formula import Step, formula_text, value_number
from tpcompile.compiler.fusion.expert_activation import activation_in
from tpcompile.compiler.fusion.matching import FusionDeclined
from tpcompile_kernels.experts import Activation, forward
from tpcompile_kernels.experts.forward import forward_outputs

from .support import check, kernels, reason_against

EXPERTS, CHOICES, WIDTH, FEATURES = 4, 2, 16, 8


def gpt_oss(gate, up, limit=7.0):
    gate, up = gate.clamp(min=None, max=limit), up.clamp(min=-limit, max=limit)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def formula_of(function):
    terms = [torch.ones(1) for _ in range(2 if "up" in function.__code__.co_varnames else 1)]
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda *terms: function(*terms))(*terms).graph
    numbers = {node: value_number(index) for index, node in enumerate(graph.nodes)}
    calls = (node for node in graph.nodes if node.op == "call_function")
    steps = [
        Step(x.target.__name__, [numbers.get(arg, arg) for arg in x.args], dict(x.kwargs)) for x in calls
    ]
    return formula_text(steps), len(terms) == 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda gate, up: F.silu(gate) * up, Activation()),
        (lambda gate, up: up * gate / (1 + torch.exp(-gate)), Activation()),
        (lambda gate, up: F.gelu(gate) * up, Activation("gelu")),
        (lambda gate: F.gelu(gate, approximate="tanh"), Activation("gelu_tanh")),
        (
            lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
            Activation("gelu_tanh"),
        ),
        (lambda gate: gate * torch.sigmoid(1.702 * gate), Activation(alpha=1.702)),
        (lambda gate, up: gate.clamp(min=0) * up, Activation("relu")),
        (lambda gate: torch.relu(gate) ** 2, Activation("relu_squared")),
        (lambda gate, up: F.silu(gate.clamp(max=10)) * up.clamp(-10, 10), Activation(limit=10.0)),
        (lambda gate, up: F.gelu(gate.clamp(max=0.3)) * up.clamp(-0.3, 0.3), Activation("gelu", limit=0.3)),
        (gpt_oss, Activation("silu", 1.702, 7.0, 1.0)),
    ],
)
def test_an_activation_and_its_constants_are_found(function, expected):
    assert activation_in(*formula_of(function)) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: F.silu(up) * gate,
        lambda gate, up: F.silu(gate) * up * 1.00001,
        lambda gate, up: F.silu(gate) + 0 * up,
        lambda gate, up: F.silu(gate.clamp(max=1e4)) * up,
        lambda gate, up: F.silu(gate) * up.clamp(-7, 7),
        lambda gate, up: F.silu(gate.clamp(max=7)) * up.clamp(max=7),
        lambda gate, up: F.silu(gate.clamp(max=7)) * up.clamp(-7.01, 7),
        lambda gate, up: F.silu(gate.clamp(-7, 7)) * up.clamp(-7, 7),
        lambda gate, up: F.silu(gate).clamp(max=7) * up.clamp(-7, 7),
        lambda gate, up: (F.silu(gate) * up).clamp(-65504, 65504),
        lambda gate, up: torch.where(gate == 0.25, gate, F.silu(gate)) * up,
        lambda gate: gate * torch.sigmoid(-gate),
        lambda gate: gate.clamp(0, 6),
        lambda gate: gate * gate,
    ],
)
def test_a_formula_that_is_only_near_one_is_declined(function):
    with pytest.raises(FusionDeclined, match="its activation"):
        activation_in(*formula_of(function))


def mixture(activation):
    """`layers` are the weights and then any biases. With three weights, the activation gets two products."""

    def run(x, ids, scores, *layers):
        torch._check(ids.shape[0] == x.shape[0])
        *w_in, w_out = (each for each in layers if each.ndim == 3)
        biases = [each for each in layers if each.ndim == 2] or [None, None]
        experts, order = ids.flatten().sort()
        offsets = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)

        def project(rows, weight, bias):
            product = F.grouped_mm(rows, weight, offs=offsets)
            return product if bias is None else product + bias[experts]

        rows = x[order // CHOICES]
        rows = project(activation(*(project(rows, weight, biases[0]) for weight in w_in)), w_out, biases[1])
        return (rows[order.argsort()].view(-1, CHOICES, WIDTH) * scores[..., None]).sum(1)

    return run


def operands(*columns, tokens=9, bias=False, train=True):
    """The last expert stays empty. The dtype is the one for which `grouped_mm` can be traced."""
    shapes = [*((EXPERTS, WIDTH, size) for size in columns), (EXPERTS, FEATURES, WIDTH)]
    shapes += [(EXPERTS, columns[0]), (EXPERTS, WIDTH)] * bias
    x, scores, *layers = (
        (torch.randn(shape) / 2).bfloat16().requires_grad_(train)
        for shape in [(tokens, WIDTH), (tokens, CHOICES), *shapes]
    )
    return x, torch.randint(EXPERTS - 1, (tokens, CHOICES)), scores, *layers


def swiglu(hidden):
    gate, up = hidden.chunk(2, 1)
    return F.silu(gate) * up


BF16 = 3e-2


@pytest.mark.parametrize(
    ("activation", "columns", "bias"),
    [
        pytest.param(swiglu, [2 * FEATURES], False, marks=pytest.mark.quick),
        (lambda hidden: gpt_oss(hidden[:, ::2], hidden[:, 1::2]), [2 * FEATURES], True),
        extended(lambda gate, up: F.gelu(gate) * up, [FEATURES] * 2, False),
        extended(lambda hidden: F.relu(hidden).square(), [FEATURES], True),
    ],
    ids=["halves", "interleaved", "two weights", "plain"],
)
def test_training(activation, columns, bias):
    check(mixture(activation), *operands(*columns, bias=bias), tolerance=BF16)
    assert kernels() == {"experts_forward": 1, "experts_backward": 1, "experts_outer": 4 if bias else 2}


def test_inference_writes_no_hidden_at_any_length(monkeypatch):
    saves = []
    monkeypatch.setattr(
        forward, "forward_outputs", lambda *given: saves.append(given[-1]) or forward_outputs(*given)
    )
    function, first = mixture(swiglu), operands(2 * FEATURES, train=False)
    for by_token in first[:3]:
        torch._dynamo.mark_dynamic(by_token, 0)
    run = check(function, *first, train=False, tolerance=BF16)
    report = last_report()
    check(function, *operands(2 * FEATURES, tokens=21, train=False), train=False, run=run, tolerance=BF16)
    assert last_report() is report and kernels() == {"experts_forward": 1} and saves == [False, False]


def test_an_unknown_activation_is_declined_and_still_right():
    check(mixture(F.mish), *operands(FEATURES), tolerance=BF16)
    assert not kernels() and "calls mish" in reason_against("experts")
