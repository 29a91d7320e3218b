"""How long Chromium takes to open the page of an 80-layer model, and to answer clicks on it."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from playwright.sync_api import Page
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from bench import browser
from bench.machine import write_results
from tpcompile.backend import compile_graph
from tpcompile.compat import join_fake_world
from tpcompile.testing import families

LAYERS = 80
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for page.json and page.html")
    parser.add_argument("--page", type=Path, help="time this page, and not that of an 80-layer Llama")
    parser.add_argument("--repeats", type=int, default=5)


def run(arguments: argparse.Namespace) -> int:
    if (executable := browser.find_chromium()) is None:
        print("This needs Chromium on PATH.", file=sys.stderr)
        return 2
    arguments.out.mkdir(parents=True, exist_ok=True)
    page = arguments.page or arguments.out / "page.html"
    if not arguments.page:
        _write_llamas_page(page)
    with browser.chromium(executable) as chromium:
        visits = [_visit(browser.new_tab(chromium), page) for _ in range(arguments.repeats)]
        version = chromium.version
    seconds = {action: [round(visit[action], 3) for visit in visits] for action in visits[0]}
    for action, times in seconds.items():
        print(f"{action}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
    results = {"chromium": version, "page_bytes": page.stat().st_size, "seconds": seconds}
    write_results(arguments.out / "page.json", "cpu", **results)
    return 0


def _write_llamas_page(page: Path) -> None:
    """The worst case: a narrow Llama has as many nodes as a wide one, and most without kernels."""
    model, batch = families.hugging_face("llama", num_hidden_layers=LAYERS), families.batch_for("llama")
    join_fake_world(0, 2)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    tpcompile.parallelize(model, mesh, example_inputs=batch)
    with tempfile.TemporaryDirectory() as dump:
        options: dict[str, Any] = {"codegen": "eager", "transport": "process_group", "dump": dump}
        torch.compile(model, backend=compile_graph, fullgraph=True, options=options)(**batch)
        shutil.copy(Path(dump, "rank0", "graph0", "page.html"), page)


def _visit(tab: Page, page: Path) -> dict[str, float]:
    """Each time ends when the result is painted. The tab is new, so nothing is cached."""
    actions: dict[str, Callable[[], object]] = {
        "open": lambda: tab.goto(page.resolve().as_uri()),
        "unfold the other layers": lambda: tab.locator(".closed > .header[title$=rest]").first.click(),
        "step to a pass": lambda: tab.click("[data-pass=capture]"),
        "search": lambda: tab.fill("#search", "mm"),
    }
    seconds = {}
    for name, action in actions.items():
        if name.startswith("unfold") and not tab.locator(".header[title$=rest]").count():
            continue
        began = time.perf_counter()
        action()
        browser.wait_until_drawn(tab)
        tab.evaluate(_PAINTED)
        seconds[name] = time.perf_counter() - began
    tab.close()
    return seconds
