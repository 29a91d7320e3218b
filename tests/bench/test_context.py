"""`python -m bench activations` and `longest`: their counts, and the search."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from bench.context import activations, longest
from bench.context.model import CONTEXT, SEQUENCE, Sizes
from tests.support import ROOT
from tests.support.pool import on_ranks

TINY = dict(heads=2, kv_heads=2, head_size=8, hidden=32, layers=1, vocabulary=32)


def results_of(line, path):
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in TINY.items()]
    command = [sys.executable, "-m", "bench", *line.split(), *flags, "--codegen=eager", "--json", path]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads(path.read_text())["results"]


@pytest.mark.parametrize(
    "peak_at",
    [lambda n: 70 * n + 999, lambda n: max(50_000 + n, 70 * n), lambda n: n * n // 9, lambda n: 10**6 + n],
    ids=["linear", "flat at first", "quadratic", "nothing fits"],
)
def test_the_search_finds_the_last_length_that_fits_in_few_steps(peak_at):
    tried = []
    found = longest.longest_within(lambda n: tried.append(n) or peak_at(n), 500_000, 16)
    assert found == max((n for n in range(16, 10_000, 16) if peak_at(n) <= 500_000), default=0)
    assert len(tried) <= 12


def test_the_peak_counts_only_tensors_that_live_at_once():
    def step():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (300, 500, 200):
            kept.new_empty(size)

    assert longest.allocated_peak(step) == 1500


@pytest.mark.extended
@on_ranks(2)
def test_the_fake_group_counts_what_real_ranks_keep(tmp_path):
    sizes, real = Sizes(**TINY), []
    for way in (SEQUENCE, CONTEXT):
        model = way.sharded(sizes, init_device_mesh("cpu", (2,), mesh_dim_names=way.axes))
        dist.broadcast(tokens := sizes.tokens(64), 0)
        real.append(activations.kept_bytes(model, tokens, "eager"))
    if dist.get_rank() == 0:
        rows = results_of("activations --ranks 2 --length 64", tmp_path / "out")
        assert [row["kept_bytes"] for row in rows[:2]] == real
        assert ["all_to_all" in row["sends"] for row in rows] == [False, True, False]


@pytest.mark.extended
def test_context_parallelism_fits_a_longer_sequence(tmp_path):
    # Well past 768 tokens, where PyTorch's attention takes a larger buffer and the peak jumps.
    tensor, context = results_of("longest --ranks 2 --mib 8 --unit 64", tmp_path / "out")
    assert context["over_tensor"] == context["length"] / tensor["length"] > 1
    assert all(0.9 < row["peak_bytes"] / 2**23 <= 1 for row in (tensor, context))
