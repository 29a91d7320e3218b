"""Generates with and fine-tunes a Hugging Face checkpoint on several ranks, beside one process.

torchrun --standalone --nproc-per-node 2 examples/real_checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct
torchrun --standalone --nproc-per-node 2 examples/real_checkpoint.py openai-community/gpt2
"""

import argparse
import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import tpcompile

PROMPT = "The three primary colours are"
TEXT = "A model too large for one device is split across several, and each computes its own share."


def fine_tune(model: Any, tokens: torch.Tensor, wrap: Callable[..., Any], steps: int = 4) -> torch.Tensor:
    loss_of = wrap(lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss)  # gathers no logits
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-5), []
    for _ in range(steps):
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks a sharded checkpoint against one process.")
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--codegen", default="eager", help="'inductor' runs faster and compiles slower")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("tp",))

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt, text = (tokenizer(words, return_tensors="pt").input_ids.to(device) for words in (PROMPT, TEXT))
    reference = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device).eval()
    reference.loss_type = "ForCausalLM"  # GPT-2 logs a warning without it, which breaks the graph

    model = tpcompile.parallelize(copy.deepcopy(reference), mesh, example_inputs={"input_ids": prompt})
    compiled = functools.partial(torch.compile, backend="tpcompile", options={"codegen": arguments.codegen})
    model.forward = compiled(model.forward)  # for the option only: generate() would compile it by itself

    tokens, expected_tokens = (
        m.generate(prompt, max_new_tokens=16, do_sample=False) for m in (model, reference)
    )
    losses, expected_losses = fine_tune(model, text, compiled), fine_tune(reference, text, lambda f: f)
    if dist.get_rank() == 0:
        print(tpcompile.plan_of(model))
        print(f"sharded:     {tokenizer.decode(tokens[0])!r}\n  losses {losses.tolist()}")
        print(f"one process: {tokenizer.decode(expected_tokens[0])!r}\n  losses {expected_losses.tolist()}")
    dist.destroy_process_group()
    torch.testing.assert_close((tokens, losses), (expected_tokens, expected_losses), rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
