"""The code of docs/tutorial.md: a small Llama, parallelized in stages and checked against one process.

torchrun --standalone --nproc-per-node 4 examples/tutorial.py
torchrun --standalone --nproc-per-node 2 examples/tutorial.py tensor_parallel --codegen eager
"""

import argparse
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

import tpcompile

Loss: TypeAlias = Callable[[Tensor], Tensor]  # from a batch of tokens
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 256
BACKEND: dict[str, Any] = {"backend": "tpcompile"}


def small_llama(layers: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(DEVICE)


def one_device(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    return lambda tokens: llama(tokens, labels=tokens).loss


def data_parallel(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp",))
    tpcompile.parallelize(llama, mesh, data_parallel="dp")
    return torch.compile(one_device(llama, sample), fullgraph=True, **BACKEND)


def fully_sharded(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp",))
    tpcompile.parallelize(llama, mesh, fully_shard="dp")
    return torch.compile(one_device(llama, sample), fullgraph=True, **BACKEND)


def tensor_parallel(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("tp",))
    tpcompile.parallelize(llama, mesh, example_inputs=(sample,))
    return torch.compile(one_device(llama, sample), fullgraph=True, **BACKEND)


def two_axes(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    tpcompile.parallelize(llama, mesh, example_inputs=(sample,), fully_shard="dp", sequence_parallel=True)
    return torch.compile(one_device(llama, sample), fullgraph=True, **BACKEND)


def long_context(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "cp"))
    llama.gradient_checkpointing_enable()
    tpcompile.parallelize(llama, mesh, fully_shard=("dp", "cp"), context_parallel="cp")
    return torch.compile(one_device(llama, sample), fullgraph=True, **BACKEND)


class NextTokenLoss(nn.Module):
    def __init__(self, llama: LlamaForCausalLM) -> None:
        super().__init__()
        self.llama = llama

    def forward(self, tokens: Tensor) -> Tensor:
        return self.score(self.llama.model(tokens).last_hidden_state, tokens)

    def score(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return self.llama.loss_function(self.llama.lm_head(hidden), tokens, VOCABULARY)


def with_fsdp2(llama: LlamaForCausalLM, sample: Tensor) -> Loss:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    tpcompile.parallelize(llama, mesh["tp"], example_inputs=(sample,), sequence_parallel=True)
    for i, block in enumerate(llama.model.layers):
        block.compile(fullgraph=True, **BACKEND)
        llama.model.layers[i] = fully_shard(checkpoint_wrapper(block), mesh=mesh["dp"])
    model = fully_shard(NextTokenLoss(llama), mesh=mesh["dp"])
    llama.model.embed_tokens.compile(fullgraph=True, **BACKEND)
    model.score = torch.compile(model.score, fullgraph=True, **BACKEND)
    return lambda tokens: model(tokens.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()])


STAGES = {
    f.__name__: f for f in (data_parallel, fully_sharded, tensor_parallel, two_axes, long_context, with_fsdp2)
}


def train(llama: LlamaForCausalLM, stage: Callable[..., Loss], batches: Tensor) -> list[dict[str, Any]]:
    history = []
    loss_of = stage(llama, batches[0])
    optimizer = torch.optim.SGD(llama.parameters(), lr=0.1)  # after the stage, which replaces the parameters
    for tokens in batches:
        loss = loss_of(tokens)
        loss.backward()
        history.append(whole_values(loss, llama))
        optimizer.step()
        optimizer.zero_grad()
    return history


def whole_values(loss: Tensor, llama: LlamaForCausalLM) -> dict[str, Any]:
    """Under FSDP2 each replica has the loss of its own rows, and the batch's is their mean."""
    mean = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean)
    gradients = (p.grad for p in llama.parameters())
    return {"loss": mean, "gradients": [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients]}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a small Llama, and checks it against one process.")
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"{', '.join(STAGES)}; by default all")
    parser.add_argument("--codegen", default="inductor", help="'eager' compiles faster and runs slower")
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}: choose from {', '.join(STAGES)}")
    if dist.get_world_size() % 2:
        parser.error("run it on an even number of ranks")
    BACKEND["options"] = {"codegen": arguments.codegen}

    torch.manual_seed(1)  # the same batches on every rank
    batches = torch.randint(VOCABULARY, (3, 2 * dist.get_world_size(), 32)).to(DEVICE)
    expected = train(small_llama(arguments.layers), one_device, batches)
    for name in arguments.stages or STAGES:
        torch.compiler.reset()
        history = train(small_llama(arguments.layers), STAGES[name], batches)
        torch.testing.assert_close(history, expected, rtol=1e-4, atol=1e-6)
        if dist.get_rank() == 0:
            losses = ", ".join(f"{step['loss']:.4f}" for step in history)
            print(f"{name}: losses {losses}. They and all gradients are those of one process.", flush=True)


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    main()
    dist.destroy_process_group()
