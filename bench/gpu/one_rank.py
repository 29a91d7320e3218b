"""Rank 0 of 8 of Llama 3 8B, as users run it.

Tensor parallelism stands beside Inductor on a model of that shard's sizes, and `fully_shard` beside FSDP2.
The other ranks do not exist and collectives move nothing, so results are not compared.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpcompile
from bench.kernels.block import MAX_AUTOTUNE
from bench.kernels.cases import DECODING_BATCH, TRAINING_TOKENS, Case, labels_of
from bench.kernels.llama import HEAD_SIZE, LlamaShard
from bench.kernels.setting import Setting
from tpcompile.backend import compile_graph
from tpcompile.compat import join_fake_world
from tpcompile_kernels.tuning.comparison import OURS
from tpcompile_kernels.tuning.measure import start_afresh
from tpcompile_kernels.tuning.timing import Timed
from tpcompile_kernels.tuning.worker import Outcome

RANKS, LAYERS, SEQUENCES = 8, 32, 2
SEQUENCE = TRAINING_TOKENS // SEQUENCES
FSDP2 = "FSDP2 + inductor"
PROMPT, CONTEXT = 1920, 2048  # the cache has room for every timed token
WHOLE, SHARD = LlamaShard("8b", 1), LlamaShard("8b", RANKS)


def cases() -> Iterator[Case]:
    for build, tokens, training in ((_training, TRAINING_TOKENS, True), (_token, DECODING_BATCH, False)):
        facts = labels_of(SHARD, tokens, training)
        measure = partial(_measure, partial(_tensor_parallel, build))
        yield Case("llama", facts.pop("shape"), measure, facts, usual_seconds=300)
    shape = f"8b-fsdp{RANKS}-{SEQUENCE}tok-train"
    yield Case("fully_shard", shape, partial(_measure, _fully_sharded), usual_seconds=300)


def _measure(steps_for: Callable[[Setting, int], dict[str, Timed]], setting: Setting) -> Outcome:
    assert setting.timer is not None
    start_afresh(setting.device)
    earlier = len(tpcompile.reports())
    with _alone_among(RANKS):
        timings = setting.timer(steps_for(setting, 1 if setting.dry_run else LAYERS), setting.device)
    reports = tpcompile.reports()[earlier:]
    return {
        "status": "ok",
        "timings": {name: asdict(timing) for name, timing in timings.items()},
        "kernels": sorted({kernel.name for report in reports for kernel in report.kernels}),
        "declined": sorted({str(note) for report in reports for note in report.declined}),
    }


def _tensor_parallel(build: Callable[..., Timed], setting: Setting, layers: int) -> dict[str, Timed]:
    training = build is _training
    captured: dict[str, Any] = {"backend": compile_graph, "mode": "reduce-overhead"}
    ours = _our_training(setting) if training else captured
    theirs = {"mode": "max-autotune-no-cudagraphs" if training else "max-autotune"}
    if setting.dry_run:  # searching takes minutes, and finds nothing on the stub
        theirs = {"mode": ours.get("mode", "default")}
    mesh = init_device_mesh(setting.device.type, (RANKS,), mesh_dim_names=("tp",))
    example = dict.fromkeys(("input_ids", "labels"), _ids(2, 16))
    model = tpcompile.parallelize(_llama(WHOLE, layers), mesh, example_inputs=example)
    return {OURS: build(model, **ours), MAX_AUTOTUNE: build(_llama(SHARD, layers), **theirs)}


def _fully_sharded(setting: Setting, layers: int) -> dict[str, Timed]:
    """Each rank has one sequence. Under FSDP2, each layer and the loss are compiled by themselves."""
    mesh = init_device_mesh(setting.device.type, (RANKS,), mesh_dim_names=("dp",))
    model = tpcompile.parallelize(_llama(WHOLE, layers), mesh, {}, fully_shard="dp")
    ids = _ids(RANKS, SEQUENCE)
    peer: Any = _llama(WHOLE, layers)
    for layer in peer.model.layers:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    fully_shard(peer, mesh=mesh)
    peer.loss_function = torch.compile(peer.loss_function)

    def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    ours = torch.compile(lambda: loss_of(model, ids), **_our_training(setting))
    return {OURS: _step(model, ours), FSDP2: _step(peer, partial(loss_of, peer, ids[:1]))}


def _our_training(setting: Setting) -> dict[str, Any]:
    return {"backend": compile_graph} | ({"options": {"kernels": "triton"}} if setting.dry_run else {})


@contextlib.contextmanager
def _alone_among(ranks: int) -> Iterator[None]:
    join_fake_world(0, ranks)
    try:
        yield
    finally:
        torch.compiler.reset()
        dist.destroy_process_group()


def _llama(sizes: LlamaShard, layers: int) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=HEAD_SIZE,
        vocab_size=sizes.vocabulary,
        num_hidden_layers=layers,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _ids(rows: int, length: int) -> Tensor:
    return torch.randint(SHARD.vocabulary, (rows, length), device="cuda")


def _training(model: nn.Module, **how: Any) -> Timed:
    ids = _ids(SEQUENCES, SEQUENCE)
    loss_of = torch.compile(lambda ids: model(ids, labels=ids).loss, **how)
    return _step(model, partial(loss_of, ids))


def _step(model: nn.Module, loss: Callable[[], Tensor]) -> Timed:
    def step() -> None:
        loss().backward()
        model.zero_grad()

    return step


def _token(model: Any, **how: Any) -> Timed:
    import transformers

    cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
    token, position = _ids(DECODING_BATCH, 1), torch.full((DECODING_BATCH, 1), PROMPT, device="cuda")
    model.eval()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A split .* runs uncompiled")  # the prompt is not timed
        model(_ids(DECODING_BATCH, PROMPT), past_key_values=cache, logits_to_keep=1)
    logits_of = torch.compile(
        lambda token, position: model(token, position_ids=position, past_key_values=cache).logits, **how
    )
    return torch.no_grad()(partial(logits_of, token, position))
