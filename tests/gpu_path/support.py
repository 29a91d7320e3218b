"""Hugging Face models on the stub GPU, and verdicts that need no measurement."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from tpcompile.api.roles import Roles
from tpcompile_kernels.tuning import Tuner, Verdict

LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
SMALL = dict(
    hidden_size=256, intermediate_size=512, num_attention_heads=2, num_key_value_heads=2, vocab_size=512
)


@functools.cache
def gpus(**axes):
    axes = axes or {"tp": dist.get_world_size()}
    return init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes))


def batch_of(rows, length):
    ids = torch.zeros(rows, length, dtype=torch.long, device="cuda")
    return {"input_ids": ids, "labels": ids}


def sharded(family="llama", sizes=None, dtype=torch.bfloat16, axes=None, **changes):
    """One layer, by default as wide as Llama 3 8B's. `changes` are roles, or else entries of its config."""
    roles = {role: changes.pop(role) for role in Roles._fields if role in changes}
    sizes = sizes or LLAMA_8B | {"vocab_size": 128256}
    common = dict(num_hidden_layers=1, tie_word_embeddings=False, eos_token_id=2, pad_token_id=1)
    config = transformers.AutoConfig.for_model(family, **(common | sizes | changes))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cuda")
    return tpcompile.parallelize(model, gpus(**axes or {}), example_inputs=batch_of(2, 16), **roles)


def training(model, **options):
    """The README's step."""
    loss_of = torch.compile(lambda **batch: model(**batch).loss, backend="tpcompile", options=options)

    def step(batch):
        loss_of(**batch).backward()
        model.zero_grad()

    return step


@contextlib.contextmanager
def verdicts(use):
    """`use` is a bool, or a function of the workload. Gives the list of those that are asked about."""
    asked = []

    def verdict(tuner, workload):
        asked.append(workload)
        return Verdict(use(workload) if callable(use) else use, "planted")

    with mock.patch.object(Tuner, "verdict", verdict):
        yield asked


def last_kernels():
    return Counter(kernel.name for kernel in tpcompile.reports()[-1].kernels)


def last_collectives():
    return tpcompile.reports()[-1].collectives


def op_calls(function):
    """The inputs of each of PyTorch's ops that it calls, as (shapes, other arguments), by the op's name."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        function()
    calls = {}
    for event in profile.events():
        calls.setdefault(event.name.partition("::")[2], []).append(
            (event.input_shapes, event.concrete_inputs)
        )
    return calls
