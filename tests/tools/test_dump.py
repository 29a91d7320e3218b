"""What a real run leaves in the `dump` folder."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checks import check_model, compiled, last_report, sharded_copy
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile import ShardingError
from tpcompile.backend import compile_graph
from tpcompile.compiler import pipeline
from tpcompile.compiler.overlap import schedule
from tpcompile.compiler.overlap.timeline import arrange
from tpcompile.compiler.stage import on_dynamo, on_joint
from tpcompile.tools import dump
from tpcompile.tools.page.changes import changes_between
from tpcompile.tools.recording import Node, Recording


def files_in(folder):
    return {path.name: path.read_text() for path in sorted(folder.iterdir()) if path.is_file()}


@pytest.mark.quick
@on_ranks(2)
def test_each_rank_dumps_every_pass_the_report_and_the_page(tmp_path):
    reference = Tower(depth=1)
    check_model(reference, reference.inputs(), PLAN, {"dump": tmp_path, "transport": "peer"})
    dist.barrier()
    assert sorted(str(x.relative_to(tmp_path)) for x in tmp_path.glob("*/*")) == [
        "rank0/graph0",
        "rank1/graph0",
    ]
    files = files_in(folder := tmp_path / f"rank{dist.get_rank()}" / "graph0")
    assert f"<title>rank{dist.get_rank()}/graph0</title>" in files.pop("page.html")
    document = json.loads(files.pop("report.json"))
    wrappers = dict(line.split(": ") for line in files.pop("wrappers.txt").splitlines()[1:])
    assert (wrappers["check_calls"], wrappers["await_inputs"]) == ("wraps the call", "not needed")
    rewrites = {name[3:-4]: text for name, text in files_in(folder / "dynamo").items()}
    assert all("linear" in text for text in rewrites.values())
    passes = {name[3:-4]: text for name, text in files.items()}
    assert [*rewrites, *passes, *wrappers] == list(last_report().pass_seconds)
    for name in ("propagate", "transport_forward"):
        assert "float32[32, 64] = placeholder(blocks.0.q.weight)  # tp: dim 0\n" in passes[name]
        assert "# tp: partial sum\n" in passes[name]
    (graph,) = document["graphs"]
    assert document["version"] == 1
    assert {collective["transport"] for collective in graph["collectives"]} == {"peer"}
    for collective in graph["collectives"]:
        assert collective["bytes"] == 2 * 10 * 64 * 4
        assert "models.py:" in collective["source"]
        assert "partial sum" in collective["cause"]


@on_ranks(2)
def test_the_timeline_adds_up_to_what_the_scheduler_planned():
    tasks, totals, recordings = [], [], []

    def noting(half, *others):
        order, total = arrange(half, *others)
        tasks.extend(half)
        totals.append(total)
        return order, total

    def backend(module, inputs):
        options = {"codegen": "eager", "overlap": "always"}
        return compile_graph(module, inputs, options=options, watch=lambda x: recordings.append(Recording(x)))

    reference = Tower(depth=1)
    with mock.patch.object(schedule, "arrange", noting):
        torch.compile(sharded_copy(reference, PLAN), backend=backend)(**reference.inputs())
    halves = recordings[0].timelines.values()

    def seconds(kind):
        return sum(span.end - span.start for spans in halves for span in spans if span.kind == kind)

    compute = sum(task.seconds for task in tasks if task.link is None)
    assert sum(max(span.end for span in spans) for spans in halves) == pytest.approx(sum(totals))
    assert seconds("compute") == pytest.approx(compute)
    assert 0 < seconds("communication") == pytest.approx(sum(task.link_seconds for task in tasks))
    assert seconds("wait") == pytest.approx(sum(totals) - compute)


def two_graphs(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def test_the_variable_dumps_each_graph_and_keeps_earlier_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("TPCOMPILE_DUMP", str(tmp_path))
    for _ in range(2):
        torch.compiler.reset()
        compiled(two_graphs, fullgraph=False)(torch.ones(3))
    first = [next(folder.glob("00_*")).read_text() for folder in sorted(tmp_path.glob("rank0/*"))]
    assert [("aten.sin" in text, "aten.cos" in text) for text in first] == [(True, False), (False, True)] * 2


def test_jobs_that_share_a_folder_never_share_a_graphs(tmp_path):
    with ThreadPoolExecutor(8) as jobs:
        assert len(set(jobs.map(dump._new_folder, [tmp_path] * 64))) == 64


def planted_pass(program):
    raise RuntimeError("planted in a pass")


def planted_rewrite(compilation):
    raise ShardingError("early")


def with_stage(stage):
    return mock.patch.object(pipeline, "STAGES", [*pipeline.STAGES, stage])


@pytest.mark.parametrize(
    ("fault", "message", "last"),
    [
        (with_stage(on_joint(planted_pass)), "planted in a pass", "planted_pass"),
        (with_stage(on_dynamo(planted_rewrite)), "early", "trace"),
    ],
    ids=["in a pass", "before any"],
)
def test_a_compile_that_fails_leaves_its_dump(tmp_path, fault, message, last):
    torch.compiler.reset()
    with fault, pytest.raises(Exception, match=message):
        compiled(lambda x: x.sin(), dump=tmp_path)(torch.ones(3))
    files = files_in(tmp_path / "rank0" / "graph0")
    *_, graph, error, page, report = files
    assert (graph[3:], error, page, report) == (f"{last}.txt", "error.txt", "page.html", "report.json")
    assert "sin" in files[graph]
    assert message in files[error]
    assert message in files[page]


def test_a_restart_of_the_trace_is_no_failure(tmp_path):
    torch.compiler.reset()
    outcomes = [torch._dynamo.exc.TensorifyScalarRestartAnalysis(), None]
    attempts = mock.Mock(side_effect=outcomes, __name__="restarting")
    with with_stage(on_joint(attempts)):
        compiled(lambda x: x.sin(), dump=tmp_path)(torch.ones(3))
    assert attempts.call_count == 2
    assert [folder.name for folder in tmp_path.glob("rank0/*")] == ["graph0"]
    assert not list(tmp_path.rglob("error.txt"))


def test_a_folder_that_cannot_be_made_is_refused_and_a_full_disk_only_warns(tmp_path):
    (tmp_path / "file").touch()
    torch.compiler.reset()
    with pytest.raises(ShardingError, match="Cannot write the dump"):
        compiled(lambda x: x + 1, dump=tmp_path / "file")(torch.ones(3))
    full = mock.patch.object(Path, "write_text", side_effect=OSError(28, "No space left on device"))
    with full, pytest.warns(UserWarning, match="incomplete: No space"):
        assert compiled(lambda x: x + 2, dump=tmp_path)(torch.ones(3)).tolist() == [3, 3, 3]


def test_with_no_dump_none_of_it_is_imported():
    program = """if True:
        import sys, torch
        torch.compile(lambda x: x + 1, backend="tpcompile", options={"codegen": "eager"})(torch.ones(3))
        print([name for name in sys.modules if name.startswith(("tpcompile.tools", "xstatic.pkg.dagre"))])
        print("tpcompile.compiler.pipeline" in sys.modules)
    """
    environment = {name: value for name, value in os.environ.items() if name != "TPCOMPILE_DUMP"}
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert printed.stdout.split() == ["[]", "True"], printed.stderr


def nodes(names, **fields):
    blank = Node("", "op", (), "", "", None, "", "forward", "unknown", (), None, None, False)
    return [blank._replace(name=name, **fields) for name in names]


def test_changes_tell_added_removed_changed_and_moved():
    after = [*nodes("bc"), *nodes("d", type="int64[2]"), *nodes("ax"), *nodes("e", module="other")]
    changes = changes_between(nodes("abcdef"), after)
    assert changes.added == {"x", "e"}
    assert [node.name for node in changes.removed] == ["e", "f"]
    assert changes.changed == {"d": {"type": ""}}
    assert changes.moved == {"a"}


@given(st.permutations("abcdefg"))
def test_as_few_nodes_as_possible_count_as_moved(order):
    moved = changes_between(nodes("abcdefg"), nodes(order)).moved
    kept = [name for name in order if name not in moved]
    longest = {}
    for name in order:
        longest[name] = 1 + max((length for other, length in longest.items() if other < name), default=0)
    assert kept == sorted(kept)
    assert len(kept) == max(longest.values())
