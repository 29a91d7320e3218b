"""Random sequences of steps, reads, writes, saves, loads and copies, sharded and on one process."""

import copy
import os
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support.checks import compiled
from tests.support.pool import on_ranks

from .support import Mlp, assert_same_weights, loss_of, pair, shared_folder
from .test_reading import READS
from .test_writing import EDITS

SCRIPTS, LENGTH = int(os.environ.get("RANDOM_SCRIPTS", 6)), 30
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    lambda parameters: torch.optim.AdamW(parameters, eps=1e-3, foreach=True),
    lambda parameters: torch.optim.Adam(parameters, eps=1e-3, fused=True),
]
FORWARD = compiled(lambda model, x: model(x))


class Script:
    """Each action takes a source of choices, and may return what it has read."""

    def __init__(self, model, make_optimizer, folder, is_sharded):
        self.model, self.folder, self.is_sharded = model, folder, is_sharded
        self.make_optimizer, self.optimizer = make_optimizer, make_optimizer(model.parameters())
        self.saved, self.views = [], []
        self.step(random.Random(0))

    def _weight(self, choices):
        return choices.choice(list(self.model.parameters()))

    def step(self, choices):
        self.optimizer.zero_grad(set_to_none=choices.random() < 0.5)
        for _ in range(choices.randint(1, 2)):
            x = torch.randn(
                3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(choices.randrange(99))
            )
            (loss := loss_of(FORWARD(self.model, x) if self.is_sharded else self.model(x))).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss + norm

    def read(self, choices):
        weight = self._weight(choices)
        tensors = [weight.detach(), weight.grad, next(reversed(self.optimizer.state[weight].values()))]
        x = choices.choice(tensors)
        return choices.choice(READS)(weight.detach() if x is None else x)

    @torch.no_grad()
    def write(self, choices):
        weight = self._weight(choices)
        edit = choices.choice(EDITS)
        edit(weight)
        weight.data.clamp_(-2, 2)

    def keep_a_view(self, choices):
        self.views.append(self._weight(choices).data[choices.randrange(3) :])

    def use_a_view(self, choices):
        return choices.choice(self.views).mul_(0.9).clone() if self.views else None

    def draw(self, choices):
        torch.manual_seed(choices.randrange(99) + dist.get_rank() * self.is_sharded)
        weight = self._weight(choices).data
        weight += 0.1 * torch.randn_like(weight)

    def save(self, choices):
        how, path = choices.choice(["one file", "own files", "dcp"]), self.folder / str(len(self.saved))
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if not self.is_sharded:
            how, path = "memory", copy.deepcopy(state)
        elif how == "dcp":
            dcp.save(
                dict(zip(state, get_state_dict(self.model, self.optimizer), strict=True)), checkpoint_id=path
            )
        else:
            torch.save(state, path := path.with_suffix(f".{dist.get_rank() * (how == 'own files')}"))
        dist.barrier()
        self.saved.append((how, path))

    def load(self, choices):
        how, path = choices.choice(self.saved) if self.saved else (None, None)
        if how == "dcp":
            weights, moments = get_state_dict(self.model, self.optimizer)
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=path)
            set_state_dict(self.model, self.optimizer, model_state_dict=weights, optim_state_dict=moments)
        elif how:
            state = copy.deepcopy(path) if how == "memory" else torch.load(path)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])

    def copy(self, choices):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))
        self.model.zero_grad()


ACTIONS = [
    "step",
    "step",
    "read",
    "read",
    "write",
    "keep_a_view",
    "use_a_view",
    "draw",
    "save",
    "load",
    "copy",
]


def check_scripts(seeds):
    torch.set_default_dtype(torch.float64)
    try:
        for seed in seeds:
            choices, done = random.Random(seed), []
            torch.manual_seed(seed)
            make_optimizer = choices.choice(OPTIMIZERS)
            with shared_folder() as folder:
                scripts = [
                    Script(m, make_optimizer, folder, not i) for i, m in enumerate(pair(lambda: Mlp(5)))
                ]
                for _ in range(LENGTH):
                    done.append((action := choices.choice(ACTIONS), number := choices.randrange(10**6)))
                    try:
                        got, want = (getattr(script, action)(random.Random(number)) for script in scripts)
                        if want is not None:
                            torch.testing.assert_close(
                                torch.tensor(got.tolist()), torch.tensor(want.tolist())
                            )
                        assert_same_weights(scripts[0].model, scripts[1].model, 1e-8)
                    except Exception as error:
                        error.add_note(f"Script {seed}: {done}")
                        raise
    finally:
        torch.set_default_dtype(torch.float32)


@on_ranks(2)
def test_on_two_ranks():
    check_scripts(range(SCRIPTS))


@on_ranks(4)
def test_with_empty_shards():
    check_scripts(range(1000, 1000 + SCRIPTS // 3))
