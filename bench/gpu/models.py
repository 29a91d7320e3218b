"""Small models in bf16 on several processes against one. The processes may share a GPU."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import tpcompile
from bench.kernels.cases import Case
from bench.kernels.setting import Setting
from tpcompile.backend import compile_graph
from tpcompile.tools.local_ranks import RankPlace, run_on_ranks
from tpcompile_kernels.tuning.worker import Outcome

STEPS = 3  # under capture: one to warm up, one that is recorded, and a replay
# Of the error that bf16 gives one process. Ranks round their partial sums, and may route a token otherwise.
MOST_ERROR = 3
AXES = {"fully_shard": "fsdp", "data_parallel": "dp", "context_parallel": "cp"}
PADDING = 0

Tensors = dict[str, Tensor]
LossOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModelCase:
    family: str
    ranks: int
    sequence_parallel: bool
    width: int = 512
    length: int = 256
    layers: int = 2
    role: str | None = None  # of a first mesh axis, which has 2 of the ranks
    kv_heads: int = 4
    padded: bool = False

    @property
    def axes(self) -> dict[str, int]:
        if self.role is None:
            return {"tp": self.ranks}
        return {AXES[self.role]: 2} | ({"tp": self.ranks // 2} if self.ranks > 2 else {})

    @property
    def name(self) -> str:
        words = [self.family, *(f"{axis}{size}" for axis, size in self.axes.items())]
        words += ["sp"] * self.sequence_parallel + ["mqa"] * (self.kv_heads == 1) + ["padded"] * self.padded
        return "-".join(words)

    def batches(self) -> Tensor:
        batches = torch.randint(PADDING + 1, 8 * self.width, (STEPS, 2, self.length))
        if self.padded:
            batches[:, 1, -self.length // 5 :] = PADDING
        return batches

    def model(self) -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(
            self.family,
            hidden_size=self.width,
            intermediate_size=2 * self.width,
            vocab_size=8 * self.width,
            num_attention_heads=8,
            num_key_value_heads=self.kv_heads,
            num_hidden_layers=self.layers,
            pad_token_id=PADDING if self.padded else None,
            **({"sliding_window": self.length // 3} if self.family == "mistral" else {}),
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def cases(layers: int) -> Iterator[Case]:
    """The first four hold every pair of family, ranks and sequence parallelism."""
    choices = itertools.product(("llama", "mixtral"), (2, 4), (False, True))
    jobs = [ModelCase(family, ranks, split, layers=layers) for family, ranks, split in choices]
    jobs.sort(key=lambda job: ((job.family == "mixtral") + (job.ranks == 4) + job.sequence_parallel) % 2)
    jobs[4:4] = _with_roles(layers)
    return (Case("model", job.name, partial(_launch, job), usual_seconds=100) for job in jobs)


def _with_roles(layers: int) -> list[ModelCase]:
    """With one KV head, attention gathers keys, and runs FlashAttention or, if padded, the efficient ops."""
    job = partial(ModelCase, family="llama", ranks=2, sequence_parallel=False, layers=layers)
    return [
        job(role="fully_shard"),
        job(role="context_parallel"),
        job(role="context_parallel", kv_heads=1, family="mistral"),
        job(role="context_parallel", kv_heads=1, padded=True),
        job(role="data_parallel"),
        job(role="data_parallel", family="mixtral"),
        job(role="fully_shard", ranks=4, sequence_parallel=True),
        job(role="context_parallel", ranks=4, kv_heads=2),
    ]


def _launch(job: ModelCase, setting: Setting) -> Outcome:
    return run_on_ranks(partial(_on_rank, job), job.ranks, setting.device.type)


def _on_rank(job: ModelCase, site: RankPlace) -> Outcome:
    options = {"kernels": "triton", "transport": "peer"}
    variants = {"uncaptured": partial(whole_loss, options)}
    if job.role is None:  # some of the roles' collectives are gloo's, which end a capture
        variants["captured"] = partial(captured_logits, options)
    return compare(job, site.device_type, variants)


def whole_loss(options: dict[str, Any], model: nn.Module) -> LossOf:
    return torch.compile(lambda ids: _loss_of(model, ids), backend=compile_graph, options=options)


def captured_logits(options: dict[str, Any], model: Any) -> LossOf:
    """The loss stays outside: between ranks on one GPU its collectives are gloo's, which end a capture."""
    backend = partial(compile_graph, options=options, mode="reduce-overhead")
    logits_of = torch.compile(lambda ids: model(ids).logits, backend=backend)
    return lambda ids: model.loss_function(logits_of(ids), ids, model.config.vocab_size)


def compare(job: ModelCase, device: str, variants: Mapping[str, Callable[[nn.Module], LossOf]]) -> Outcome:
    """On every rank."""
    torch.manual_seed(0)
    whole, batches = job.model(), job.batches()
    in_fp32 = copy.deepcopy(whole).float()
    exacts = [_step(in_fp32, partial(_loss_of, in_fp32), ids) for ids in batches]
    whole, batches = whole.to(device), batches.to(device)
    roundeds = [_step(whole, partial(_loss_of, whole), ids) for ids in batches]
    mesh = init_device_mesh(device, tuple(job.axes.values()), mesh_dim_names=tuple(job.axes))
    role: dict[str, Any] = {job.role: AXES[job.role]} if job.role else {}
    if job.role and hasattr(whole.config, "num_local_experts"):
        role["expert_parallel"] = AXES[job.role]
    example = {"input_ids": batches[0], "labels": batches[0]}
    model = tpcompile.parallelize(
        copy.deepcopy(whole), mesh, example_inputs=example, sequence_parallel=job.sequence_parallel, **role
    )
    faults = []
    for variant, compile_model in variants.items():
        torch.compiler.reset()
        loss_of = compile_model(model)
        for index, (ids, exact, rounded) in enumerate(zip(batches, exacts, roundeds, strict=True)):
            found = _step(model, loss_of, ids)
            for fault in (*_unequal_replicas(found), *_too_far(found, exact, rounded)):
                faults.append(f"{variant}, in step {index}, {fault}")
    kernels = sorted({kernel.name for report in tpcompile.reports() for kernel in report.kernels})
    declined = sorted({str(note) for report in tpcompile.reports() for note in report.declined})
    outcome = {"status": "wrong", "reason": faults[0], "faults": faults} if faults else {"status": "ok"}
    return {**outcome, "kernels": kernels, "declined": declined}


def _loss_of(model: Any, ids: Tensor) -> Tensor:
    if model.config.pad_token_id is None:
        return model(ids, labels=ids).loss
    is_token = ids != PADDING
    return model(ids, attention_mask=is_token.long(), labels=ids.where(is_token, -100)).loss


def _step(model: nn.Module, loss_of: LossOf, ids: Tensor) -> Tensors:
    model.zero_grad()
    loss = loss_of(ids)
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"the loss": loss.detach(), **{f"the gradient of {name}": x for name, x in gradients.items()}}


def _unequal_replicas(found: Tensors) -> Iterator[str]:
    own = {
        name: _digest(x.to_local() if isinstance(x, DTensor) else x)
        for name, x in found.items()
        if not isinstance(x, DTensor) or all(placement.is_replicate() for placement in x.placements)
    }
    digests: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, own)
    return (f"{name} differs between ranks" for name in own if len({each[name] for each in digests}) > 1)


def _digest(x: Tensor) -> str:
    return hashlib.sha256(x.cpu().flatten().view(torch.uint8).numpy().tobytes()).hexdigest()


def _too_far(found: Tensors, exact: Tensors, rounded: Tensors) -> Iterator[str]:
    for name, wanted in exact.items():
        ours = found[name]
        ours = ours.full_tensor() if isinstance(ours, DTensor) else ours
        error, usual = ((x.cpu().float() - wanted).norm().item() for x in (ours, rounded[name]))
        one_rounding = torch.finfo(torch.bfloat16).eps / 2 * wanted.norm().item()
        if not error <= MOST_ERROR * max(usual, one_rounding):
            yield f"{name} is off by {error:.3g}, and by {usual:.3g} on one process"
