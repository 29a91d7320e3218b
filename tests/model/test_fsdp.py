"""`parallelize` on the tp axis, then `fully_shard` on the others, against one process."""

import functools
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    compiled,
    grid,
    planned,
    sharded_copy,
    tp_mesh,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks
from tpcompile.testing.families import VOCABULARY, hugging_face


class LanguageModel(Tower):
    """No axis divides its vocabulary, its KV heads or its MLP."""

    def __init__(self, tied):
        super().__init__(heads=6, kv_heads=3, head_size=8, hidden=37, bias=True)
        self.embedding, self.norm = nn.Embedding(VOCABULARY, self.width), nn.RMSNorm(self.width)
        self.head = nn.Linear(self.width, VOCABULARY, bias=False)
        self.recomputes = False
        if tied:
            self.head.weight = self.embedding.weight
            nn.init.normal_(self.head.weight, std=0.1)

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.score(x, labels)

    def score(self, x, labels):
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), labels.flatten())


@dataclass(frozen=True)
class Recipe:
    """The defaults compile every part. `steps` are done to each block, in order."""

    steps: str = "compile shard"
    rest: str = "parts"  # or "whole", for torch.compile of the root, or "eager"
    llama: bool = False
    tied: bool = False
    sequence_parallel: bool = False
    bf16: bool = False
    reshard: bool = True
    micro_batches: int = 1
    codegen: str = "eager"

    def __str__(self):
        changes = [f"{key}={value}" for key, value in vars(self).items() if value != getattr(Recipe, key)]
        return ",".join(changes).replace(" ", "+") or "default"


def build(recipe, reference, data_mesh, model_mesh):
    if recipe.llama:
        how = {"example_inputs": {"input_ids": torch.zeros(2, 4, dtype=torch.long)}}
    else:
        how = {"plan": PLAN | {"embedding": "rowwise", "head": "colwise"}}
    model = sharded_copy(reference, mesh=model_mesh, sequence_parallel=recipe.sequence_parallel, **how)
    backend = {"backend": "tpcompile", "options": {"codegen": recipe.codegen}}
    policy = MixedPrecisionPolicy(torch.bfloat16 if recipe.bf16 else None, torch.float32)
    shard = functools.partial(
        fully_shard, mesh=data_mesh, mp_policy=policy, reshard_after_forward=recipe.reshard
    )
    actions = {
        "compile": lambda block: block.compile(fullgraph=True, **backend) or block,
        "torch.compile": lambda block: torch.compile(block, fullgraph=True, **backend),
        "checkpoint_wrapper": checkpoint_wrapper,
        "shard": shard,
    }
    blocks = model.model.layers if recipe.llama else model.blocks
    for step in recipe.steps.split():
        if step == "recompute" and recipe.llama:
            model.gradient_checkpointing_enable()
        elif step == "recompute":
            model.recomputes = True
        else:
            for i, block in enumerate(blocks):
                blocks[i] = actions[step](block)
    shard(model)
    if recipe.rest == "parts" and recipe.llama:
        for layer in (model.model.embed_tokens, model.model.norm, model.lm_head):
            layer.compile(fullgraph=True, **backend)
    elif recipe.rest == "parts":
        model.embedding.compile(fullgraph=True, **backend)
        model.score = torch.compile(model.score, fullgraph=True, **backend)
    return torch.compile(model, **backend) if recipe.rest == "whole" else model


def loss_of(model, tokens):
    output = model(input_ids=tokens, labels=tokens)
    return getattr(output, "loss", output)


def check_training(recipe, data_mesh, model_mesh):
    """Returns the reports of the graphs that communicate."""
    if recipe.llama:
        reference = hugging_face("llama", tie_word_embeddings=recipe.tied).train()
    else:
        reference = LanguageModel(recipe.tied)
    model, before = build(recipe, reference, data_mesh, model_mesh), len(tpcompile.reports())
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    tolerance = 4e-2 if recipe.bf16 else 2e-5  # bf16 has 8 bits, and the reference is in fp32
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*returned a view tensor")
        warnings.filterwarnings("ignore" if recipe.rest == "eager" else "error", ".*runs uncompiled")
        for _ in range(3):
            tokens = torch.randint(3, VOCABULARY, (data_mesh.size(), recipe.micro_batches, 2, 7))
            for i, mine in enumerate(tokens[dist.get_rank() // model_mesh.size()], 1):
                model.set_requires_gradient_sync(i == recipe.micro_batches)
                loss = loss_of(model, mine)
                assert_close(loss, loss_of(reference, mine), "loss", tolerance)
                (loss / recipe.micro_batches).backward()
            loss_of(reference, tokens.flatten(0, 2)).backward()
            assert_gradients_close(model, reference, tolerance)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return [report for report in tpcompile.reports()[before:] if report.collectives]


RECIPES = [
    Recipe("checkpoint_wrapper torch.compile shard", tied=True, bf16=True, micro_batches=2),
    extended(Recipe("shard compile recompute", sequence_parallel=True, reshard=False)),
    extended(Recipe(micro_batches=2)),
    extended(Recipe("shard torch.compile", rest="eager", tied=True)),
    extended(Recipe("compile checkpoint_wrapper shard", sequence_parallel=True, bf16=True)),
    extended(Recipe("shard", rest="whole", tied=True)),
    extended(Recipe("checkpoint_wrapper shard", rest="whole")),
    extended(Recipe("compile shard recompute", rest="whole")),
    extended(
        Recipe("checkpoint_wrapper compile shard", tied=True, sequence_parallel=True, codegen="inductor")
    ),
    extended(Recipe(bf16=True, reshard=False, codegen="inductor")),
    extended(Recipe("compile shard recompute", llama=True, tied=True, sequence_parallel=True)),
    extended(Recipe("checkpoint_wrapper torch.compile shard", llama=True, bf16=True, micro_batches=2)),
    extended(Recipe("shard recompute", rest="whole", llama=True)),
]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@on_ranks(4)
def test_training(recipe):
    reports = check_training(recipe, grid()["dp"], grid()["tp"])
    *ends, block = sorted(reports, key=lambda report: sum(c.bytes > 999 for c in report.collectives))
    assert len(ends) == (0 if recipe.rest == "eager" else 2), "equal blocks compile once"
    collectives = [c for report in reports for c in report.collectives]
    assert {(c.axis, c.transport) for c in collectives} == {("tp", "peer")}
    assert not [c.cause for c in collectives if "a weight" in c.cause]
    # A checkpoint inside a graph turns sequence parallelism on.
    has_checkpoint = recipe.steps.startswith(("checkpoint_wrapper", "shard recompute"))
    assert bool(planned(block)["forward", "reduce_scatter"]) == (recipe.sequence_parallel or has_checkpoint)


@pytest.mark.extended
@on_ranks(4)
def test_sharding_only_the_root_leaves_one_graph():
    assert len(check_training(Recipe("", rest="whole", tied=True), grid()["dp"], grid()["tp"])) == 1


@pytest.mark.extended
@on_ranks(8)
def test_hsdp_on_a_third_axis():
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("replica", "dp", "tp"))
    recipe = Recipe(tied=True, sequence_parallel=True, micro_batches=2)
    assert len(check_training(recipe, mesh["replica", "dp"], mesh["tp"])) == 3


@pytest.mark.parametrize("compile_it", [False, True])
@on_ranks(4)
def test_a_call_that_passes_by_fsdp_never_trains_on_mixed_rows(compile_it):
    model = tpcompile.parallelize(nn.Sequential(nn.Linear(4, 6)), grid()["tp"], {"0": "colwise"})
    (layer,) = fully_shard(model, mesh=grid()["dp"])
    rows = torch.full((2, 4), 1.0 + grid()["dp"].get_local_rank())
    with pytest.raises(tpcompile.ShardingError, match="the values"):
        (compiled(layer) if compile_it else layer)(rows).sum().backward()


@on_ranks(2)
def test_a_layer_left_uncompiled_is_named():
    model = tpcompile.parallelize(nn.Sequential(nn.Embedding(5, 4)), tp_mesh(), {"0": "rowwise"})
    with pytest.warns(UserWarning, match="Embedding runs uncompiled"):
        model(torch.arange(3))
