"""The cases, with the most telling first in case time runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from bench.kernels.block import Block, measure_block
from bench.kernels.ceilings import measure_ceilings
from bench.kernels.compiler import measure_saved
from bench.kernels.covering import COVERING
from bench.kernels.llama import RANKS, LlamaShard
from bench.kernels.mixtures import MIXTURES
from bench.kernels.results import CEILINGS
from bench.kernels.setting import Setting
from tpcompile_kernels.attention.workloads import AttentionWorkload, DecodeWorkload
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.norm.workloads import NormWorkload
from tpcompile_kernels.projection.workloads import QkvWorkload, SkinnyWorkload
from tpcompile_kernels.tuning.measure import measure
from tpcompile_kernels.tuning.tuner import workload_key
from tpcompile_kernels.tuning.worker import Outcome
from tpcompile_kernels.workload import Workload

TRAINING_TOKENS, DECODING_BATCH = 8192, 16
# Tokens, and whether they train.
OTHER_SIZES = [
    (1, False),
    (2048, False),
    (2048, True),
    (16384, True),
    (128, False),
    (512, True),
    (16384, False),
    (4, False),
]
_TINY_EXPERTS = ExpertsWorkload(training=True, tokens=23, choices=2, experts=3, width=40, hidden=56)


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: str  # words with dashes between, such as "8b-tp2-8192tok-train"
    run: Callable[[Setting], Outcome]  # picklable
    facts: dict[str, Any] = field(default_factory=dict)  # for the results file
    workload: Workload | None = None
    usual_seconds: float = 10  # a guess, by which it is not started too late

    @property
    def name(self) -> str:
        return f"{self.kernel} {self.shape}".strip()


def select(cases: Iterable[Case], kernels: Sequence[str], shapes: Sequence[str]) -> list[Case]:
    """Those of any of `kernels` that have all the words of any of `shapes`, after the ceilings."""
    cases = list(cases)
    chosen = [
        case
        for case in cases
        if case.kernel in (kernels or [case.kernel])
        and any(set(shape.split("-")) <= set(case.shape.split("-")) for shape in shapes or [case.shape])
    ]
    if not chosen:
        known = ", ".join(dict.fromkeys(case.kernel for case in cases))
        words = ", ".join(sorted({word for case in cases for word in case.shape.split("-")}))
        raise ValueError(f"no case matches. The kernels are {known}. A shape's words are {words}.")
    return [Case(CEILINGS, "", measure_ceilings), *chosen]


def _measure(workload: Workload, setting: Setting) -> Outcome:
    device = setting.device
    # Some baselines compile themselves. Where nothing is timed, they need not wait for a C++ compiler.
    with torch.compiler.set_stance(force_backend=None if device.type == "cuda" else "aot_eager"):
        return measure(
            workload, device, setting.timer, setting.tiles, sweep=setting.sweep, all_baselines=True
        )


def _facts(work: Workload | Block, **labels: Any) -> dict[str, Any]:
    return {**labels, "sizes": asdict(work), "flops": work.flops, "moved_bytes": work.moved_bytes}


def workload_case(workload: Workload, shape: str, **labels: Any) -> Case:
    facts = _facts(workload, key=workload_key(workload), **labels)
    return Case(workload.name, shape, partial(_measure, workload), facts, workload)


def _block_case(block: Block, shape: str, **labels: Any) -> Case:
    return Case("block", shape, partial(measure_block, block), _facts(block, **labels), usual_seconds=100)


def _saved_case(workload: Workload, shape: str, **labels: Any) -> Case:
    facts = {**labels, "sizes": asdict(workload)}
    return Case(f"{workload.name}_saved", shape, partial(measure_saved, workload), facts)


def labels_of(rank: LlamaShard | str, tokens: int, training: bool, variant: str = "") -> dict[str, Any]:
    name = rank if isinstance(rank, str) else rank.name
    words = [name, f"{tokens}tok", "train" if training else "infer", variant]
    labels = {"rank": name, "tokens": tokens, "training": training, "variant": variant}
    return {"shape": "-".join(filter(None, words)), **labels}


def _layer(rank: LlamaShard, tokens: int, training: bool) -> Iterator[Case]:
    decoding = tokens <= DECODING_BATCH
    workloads = [
        rank.decode(tokens) if decoding else rank.attention(tokens, training),
        rank.mlp(tokens, training),
        rank.qkv(tokens, training),
        rank.norm(tokens, training),
        *([rank.mean_loss(tokens)] if training else []),
    ]
    for workload in workloads:
        yield workload_case(workload, **labels_of(rank, tokens, training))
    for name, projection in rank.projections(tokens).items() if decoding else ():
        yield workload_case(projection, **labels_of(rank, tokens, training, name))


def _usual_layers(rank: LlamaShard) -> Iterator[Case]:
    yield from _layer(rank, TRAINING_TOKENS, training=True)
    yield from _layer(rank, DECODING_BATCH, training=False)


def _through_the_compiler(rank: LlamaShard) -> Iterator[Case]:
    """They come after `_usual_layers`, whose tiles they use."""
    tokens, batch = TRAINING_TOKENS, DECODING_BATCH
    yield _block_case(rank.block(tokens, training=True), **labels_of(rank, tokens, True))
    yield _block_case(rank.block(batch, training=False), **labels_of(rank, batch, False))
    yield _saved_case(rank.mlp(tokens, training=True), **labels_of(rank, tokens, True))


def _variants(rank: LlamaShard) -> Iterator[Case]:
    tokens, batch = TRAINING_TOKENS, DECODING_BATCH
    attention, mlp = rank.attention(tokens, training=True), rank.mlp(tokens, training=True)
    variants = {
        "bool": replace(attention, mask="bool"),  # as a model hands SDPA a padded batch
        "cudnn_bias": replace(attention, mask="bias"),  # as torch 2.11 hands that on to cuDNN
        "full": replace(attention, causal=False),
        "padding": replace(attention, mask="padding"),
        "additive": replace(attention, mask="additive"),
        "window": replace(attention, window=1024),
        "softcap": replace(attention, softcap=50.0),
        "longer_kv": replace(attention, kv_length=2 * attention.kv_length),
        "sinks": replace(attention, sinks="bfloat16"),
        "latent": replace(attention, head_size=192, value_size=128, kv_heads=attention.heads),
        "geglu": replace(mlp, activation="gelu_tanh"),
        "gelu": replace(mlp, activation="gelu", gated=False, bias=True),
        "bias": replace(rank.qkv(tokens, training=True), bias=True),
        "no_residual": replace(rank.norm(tokens, training=True), residual=False),
        "layernorm": replace(rank.norm(tokens, training=True), centered=True),
    }
    for name, workload in variants.items():
        yield workload_case(workload, **labels_of(rank, tokens, True, name))
    yield workload_case(replace(rank.decode(batch), mask="none"), **labels_of(rank, batch, False, "unmasked"))


def _experts(tokens: int, training: bool) -> Iterator[Case]:
    for name, layer in MIXTURES.items():
        workload = replace(layer, tokens=tokens, training=training)
        yield workload_case(workload, **labels_of(name, tokens, training))
        if training and tokens == TRAINING_TOKENS:
            yield _saved_case(workload, **labels_of(name, tokens, training))


def _ragged_workloads() -> Iterator[Case]:
    heads: dict[str, Any] = {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 32, "causal": True}
    workloads = [
        AttentionWorkload(training=True, q_length=41, kv_length=41, **heads),
        DecodeWorkload(q_length=1, kv_length=75, **heads),
        QkvWorkload(training=True, tokens=23, width=40, features=(64, 32, 32), rotated=2, head_size=32),
        MlpWorkload(training=True, tokens=23, width=40, hidden=56),
        _TINY_EXPERTS,
        NormWorkload(training=True, tokens=5, width=72),
        HeadLossWorkload(training=True, tokens=23, width=40, vocabulary=101),
        MeanLossWorkload(tokens=23, width=40, vocabulary=101),
        SkinnyWorkload(tokens=3, width=136, features=40),
    ]
    return (workload_case(workload, "tiny") for workload in workloads)


def cpu_cases() -> Iterator[Case]:
    yield from _ragged_workloads()
    block = Block(batch=2, length=24, width=64, heads=2, kv_heads=1, head_size=32, hidden=48)
    yield _block_case(block, "tiny-train")
    yield _block_case(replace(block, length=1, context=40), "tiny-infer")
    yield _saved_case(MlpWorkload(training=True, tokens=24, width=64, hidden=48), "tiny")
    yield _saved_case(_TINY_EXPERTS, "tiny")


def gpu_cases() -> Iterator[Case]:
    """A workload that two ranks share runs once."""
    seen: set[Workload] = set()
    for case in _by_priority():
        if case.workload not in seen:
            yield case
        if case.workload is not None:
            seen.add(case.workload)


def _by_priority() -> Iterator[Case]:
    first, second, *others = RANKS
    yield from _usual_layers(first)
    yield from _through_the_compiler(first)
    yield workload_case(first.head_loss(TRAINING_TOKENS), **labels_of(first, TRAINING_TOKENS, True))
    yield from _experts(TRAINING_TOKENS, training=True)
    yield from _experts(DECODING_BATCH, training=False)
    yield from _variants(first)
    yield from _ragged_workloads()
    for rank in (second, *others):
        yield from _usual_layers(rank)
    yield from _through_the_compiler(second)
    yield from (workload_case(workload, f"covering-{index}") for index, workload in enumerate(COVERING))
    for tokens, training in OTHER_SIZES:
        for rank in RANKS:
            yield from _layer(rank, tokens, training)
        yield from _experts(tokens, training)
    for rank in others:
        yield from _through_the_compiler(rank)
