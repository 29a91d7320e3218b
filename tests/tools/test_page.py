"""The page, clicked through in Chromium."""

import contextlib
import json
import os
import re
from importlib import resources
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bench import browser
from tests.support.checks import compiled, sharded_copy, tp_mesh
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile.backend import compile_graph
from tpcompile.compiler.pipeline import STAGES
from tpcompile.compiler.stage import on_joint
from tpcompile.tools.page import write_page
from tpcompile.tools.recording import Recording

from .test_dump import planted_pass, with_stage

MARKUP = "</script><img src=x onerror=alert(1)><!--<script>$data"


class Tab:
    def __init__(self, page):
        self.page = page

    def __getitem__(self, selector):
        browser.wait_until_drawn(self.page)
        return self.page.locator(selector)

    def click(self, *selectors):
        for selector in selectors:
            self[selector].first.click()

    def text(self, selector):
        return self[selector].first.text_content()

    def section(self, title):
        return self.text(f'#panel section:has(> h3:has-text("{title}"))')

    def unfold(self, *paths):
        self.click(*(f'[data-group="{path}"] > .header' for path in paths))


@pytest.fixture(scope="module")
def chromium():
    if (executable := browser.find_chromium()) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with browser.chromium(executable) as running:
        yield running


@pytest.fixture
def visit(chromium):
    """Opens a page. It may request nothing, log nothing and open no dialog."""
    page, addresses, requests, faults = browser.new_tab(chromium), [], [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(str(fault)))

    def open_page(path):
        addresses.append(path.as_uri())
        page.goto(path.as_uri())
        return Tab(page)

    yield open_page
    page.close()
    assert (requests, faults) == (addresses, [])


@on_ranks(2)
def dump_a_tower(folder):
    """It is compiled and not run, since its kernels would be interpreted."""

    def backend(module, inputs):
        options = {"codegen": "eager", "kernels": "triton", "transport": "process_group", "dump": folder}
        compile_graph(module, inputs, options=options)
        return mock.Mock(side_effect=InterruptedError)

    reference = Tower(depth=4)
    with contextlib.suppress(InterruptedError):
        torch.compile(sharded_copy(reference, PLAN), backend=backend)(**reference.inputs())


@pytest.fixture(scope="module")
def tower_dump(tmp_path_factory):
    dump_a_tower(folder=(folder := tmp_path_factory.mktemp("dump")))
    return folder / "rank0" / "graph0"


@pytest.fixture
def tower(visit, tower_dump):
    return visit(tower_dump / "page.html")


def test_every_pass_has_its_purpose():
    script = (resources.files("tpcompile.tools.page") / "static" / "passes.js").read_text("utf-8")
    described = re.findall(r'^  (\w+): "[A-Z].*\.",$', script, re.MULTILINE)
    assert set(described) == {"trace", *(stage.name for stage in STAGES if stage.level in ("joint", "half"))}


def test_modules_fold_and_nodes_have_the_colours_of_the_legend(tower):
    assert tower['.open[data-group="blocks.0"]'].count() == 1
    assert "6 \N{MULTIPLICATION SIGN} all_reduce" in tower.text('.closed:has-text("blocks.1 … 3")')
    assert tower[".node.collective"].count() == 0
    tower.unfold("blocks.0.out")

    def tint(selector):
        return tower[selector].first.evaluate("(x) => x.style.getPropertyValue('--tint')")

    legend = [tint(f'#legend span:has-text("{name}") i') for name in ("split over tp", "partial over tp")]
    inside = '[data-group="blocks.0.out"] .node'
    assert [tint(f"{inside}.input"), tint(f'{inside}:has-text("mm")')] == legend
    assert len(set(legend)) == 2
    product, reduction = (
        tower[f'{inside}:has-text("{name}")'].bounding_box() for name in ("mm", "all_reduce")
    )
    assert product["y"] + product["height"] < reduction["y"]
    assert tower[f'{inside}:has-text("wait_tensor")'].count() == 0
    tower.click("#views")
    assert tower[f'{inside}:has-text("wait_tensor")'].count() == 1
    tower.unfold("blocks.0.out")
    assert tower[inside].count() == 0
    tower.click("#fold")
    assert tower[".open"].count() == 0


def test_a_node_leads_to_its_cause_its_source_and_its_kernel(tower, tower_dump):
    first = json.loads((tower_dump / "report.json").read_text())["graphs"][0]["collectives"][0]
    tower.unfold("blocks.0.out")
    tower.click(".node.collective")
    assert tower.text(".cause") == first["cause"]
    assert "self.out(mixed" in tower.text(".line.marked")
    assert tower[".line.marked"].get_attribute("data-line") == first["source"].rpartition(":")[2]
    assert "def forward(self, x):" in tower.section("Source")
    tower.click('.node.kernel:has-text("attention_forward")')
    assert "def attention_forward_kernel(" in tower.section("Triton kernel")
    assert "Added by fuse" in tower.section("Cause")
    tower.click('#tabs :text("report")', '#panel .row.kernel:has-text("swiglu_backward")')
    assert tower.text('#phases [aria-selected="true"]') == "backward"
    assert "def mlp_backward_kernel(" in tower.section("Triton kernel")
    tower.click('#tabs :text("report")', '#panel .row.collective:has-text("backward")')
    assert tower['[data-group="blocks.3"] .collective.selected'].count() == 1


def test_stepping_shows_what_each_pass_changed(tower):
    current, passes = (tower[x].bounding_box() for x in ("[aria-current=step]", "#passes"))
    assert passes["y"] < current["y"] < passes["y"] + passes["height"]
    tower.click("[data-pass=propagate]")
    assert "all_reduce" not in tower.text("#canvas")
    tower.click("#next")
    assert tower.text("#panel h2") == "reshard"
    assert tower.text("[data-pass=reshard] .added") == "+16"  # two moves a layer, and the result of each
    tower.click('#panel .row:has-text("all_reduce")')
    assert tower.text(".node.selected b") == "all_reduce"
    tower.click("#previous")
    assert "This pass has no node" in tower.text("#panel")
    tower.click("[data-pass=fuse]", '#tabs :text("changes")', '#panel section:has-text("removed") .row')
    assert tower.text("[aria-current=step] b") == "choose_carriers"
    assert tower[".node.selected"].count() == 1
    tower.click('#tabs :text("changes")', "[data-pass=verify_layouts]")
    assert "It changed nothing" in tower.text("#panel")


def test_clicks_take_effect_in_order_however_fast_they_come(tower):
    def click_at_once(*selectors):
        script = "(body, all) => all.map((x) => body.querySelector(x).click()) && body.ariaBusy"
        assert tower["body"].evaluate(script, selectors) == "true"

    click_at_once("#panel .row.kernel")
    tower.click("[data-pass=propagate]")
    click_at_once("#next", "#next", "#previous")
    assert tower.text("[aria-current=step] b") == "reshard"


def test_search_finds_nodes_inside_folded_modules(tower):
    tower["#search"].fill("ALL_REDUCE blocks.3.down wait")
    assert tower["#panel .row"].count() == 0
    tower["#search"].fill("ALL_REDUCE blocks.3.down")
    assert tower.text(".match b") == "blocks.1 … 3"
    tower["#search"].press("Enter")
    assert tower.text('[data-group="blocks.3.down"] .selected b') == "all_reduce"
    box, frame = tower[".node.selected"].bounding_box(), tower["#viewport"].bounding_box()
    assert frame["y"] < box["y"] < frame["y"] + frame["height"]


def test_the_timeline_is_an_estimate_linked_to_the_nodes(tower):
    assert "estimate" in tower.text("footer")
    assert tower["rect.communication"].count() == 8
    tower["rect.communication"].nth(3).click()
    assert tower.text('[data-group="blocks.1.down"] .selected b') == "all_reduce"
    assert tower["rect.communication.selected"].count() == 1
    width = tower["#tracks svg"].bounding_box()["width"]
    tower.click("#time-in")
    assert tower["#tracks svg"].bounding_box()["width"] == pytest.approx(2 * width, abs=1)


@on_ranks(2)
def dump_a_variant(folder, variant):
    reference = Tower(depth=1)
    if variant == "dtensor":
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        model = parallelize_module(reference, tp_mesh(), {name: styles[x]() for name, x in PLAN.items()})
    else:
        model = sharded_copy(reference, PLAN, sequence_parallel=variant == "dynamic")
    with torch.set_grad_enabled(variant != "inference"):
        compiled(model, dynamic=variant == "dynamic", overlap="always", dump=folder)(**reference.inputs())


@pytest.mark.extended
@pytest.mark.parametrize("variant", ["dynamic", "inference", "dtensor"])
def test_every_pass_draws_in_every_phase(visit, tmp_path, variant):
    dump_a_variant(folder=tmp_path, variant=variant)
    tab = visit(tmp_path / "rank0" / "graph0" / "page.html")
    assert tab["#phases button"].count() == (1 if variant == "inference" else 2)
    for phase in tab["#phases button"].all():
        phase.click()
        tab.click("#views")
        for step in tab[".pass:not(.idle)"].evaluate_all("(all) => all.map((x) => x.dataset.pass)"):
            tab.click(f"[data-pass={step}]")
            assert tab["#canvas .node"].count() > 0
            assert "NaN" not in tab["#canvas"].inner_html()


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({MARKUP: nn.Linear(2, 2)})

    def forward(self, x):
        return self.parts[MARKUP](x)  # </script><img src=x onerror=alert(2)><!--


def recorded(function, *inputs):
    recordings = []

    def backend(module, given):
        def watch(each):
            recordings.append(Recording(each, module))

        return compile_graph(module, given, options={"codegen": "eager"}, watch=watch)

    torch.compiler.reset()
    torch.compile(function, backend=backend)(*inputs)
    return recordings


@pytest.mark.quick
def test_names_and_source_stay_text(visit, tmp_path):
    recordings = recorded(Named(), torch.ones(4, 2)) + recorded(lambda x: x.cos(), torch.ones(2))
    recordings[0].error = MARKUP
    write_page(tmp_path / "page.html", recordings, title=f"</title>{MARKUP}", summary=MARKUP)
    tab = visit(tmp_path / "page.html")
    assert tab.page.title() == tab.text("#title") == f"</title>{MARKUP}"
    assert MARKUP in tab.section("Summary")
    assert MARKUP in tab.text("#failure")
    tab["#search"].fill("addmm <img")
    tab.click("#panel .row")
    assert tab.text(".open:has(> .content > .selected) > .header") == MARKUP
    assert f"parts.{MARKUP}" in tab.text("#panel dl")
    assert tab.text(".line.marked").endswith("# </script><img src=x onerror=alert(2)><!--\n")
    assert tab["img"].count() == 0
    tab["#graphs"].select_option(index=1)
    assert tab[".node b"].all_text_contents() == ["x", "cos", "output"]


def test_the_page_of_a_failed_compile_opens_at_the_failure(visit, tmp_path):
    torch.compiler.reset()
    with with_stage(on_joint(planted_pass)), pytest.raises(Exception, match="planted"):
        compiled(lambda x: x.sin(), dump=tmp_path)(torch.ones(3))
    tab = visit(tmp_path / "rank0" / "graph0" / "page.html")
    assert "RuntimeError: planted in a pass" in tab.text("#failure")
    assert tab.text(".pass.failed[aria-current=step] b") == "planted_pass"
    assert "sin" in tab.text("#canvas")


@pytest.mark.extended
def test_a_node_leads_to_inductors_code_with_a_cold_or_a_warm_cache(visit, tmp_path):
    x, w = torch.ones(4, 8, requires_grad=True), torch.ones(8, 8)
    for number in range(2):
        torch.compiler.reset()
        compiled(lambda x, w: (x.sin() @ w).tanh(), codegen="inductor", dump=tmp_path)(x, w)
        folder = tmp_path / "rank0" / f"graph{number}"
        assert "def call(" in (folder / "inductor_backward.py").read_text()
        tab, code = visit(folder / "page.html"), {}
        for name in ("sin", "mm", "tanh", "cos"):
            tab.click(
                f'#phases :text("{"backward" if name == "cos" else "forward"}")', f".node[data-name={name}]"
            )
            code[name] = tab.section("Inductor")
        assert "extern_kernels.mm(" in code["mm"]
        for name in ("sin", "tanh", "cos"):
            assert [other for other in ("sin", "tanh", "cos") if f"{other}(" in code[name]] == [name]
