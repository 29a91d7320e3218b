"""How long Chromium takes to open the page of an 80-layer model, and to answer clicks on it."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page

import tpcompile_cli
from bench import browser
from bench.cost import FULL_SIZE
from bench.machine import describe_machine

FORMAT_VERSION = 1
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for page.json and page.html")
    parser.add_argument("--page", type=Path, help="time this page, and not that of Llama 3 70B")
    parser.add_argument("--repeats", type=int, default=5)


def run(arguments: argparse.Namespace) -> int:
    if (executable := browser.find_chromium()) is None:
        print("This needs Chromium on PATH.", file=sys.stderr)
        return 2
    arguments.out.mkdir(parents=True, exist_ok=True)
    page = arguments.page or arguments.out / "page.html"
    if not arguments.page and (status := _explain_llama(page)):
        return status
    with browser.chromium(executable) as chromium:
        visits = [_visit(browser.new_tab(chromium), page) for _ in range(arguments.repeats)]
        version = chromium.version
    seconds = {action: [round(visit[action], 3) for visit in visits] for action in visits[0]}
    for action, times in seconds.items():
        print(f"{action}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
    document = {
        "version": FORMAT_VERSION,
        "machine": describe_machine("cpu"),
        "chromium": version,
        "page_bytes": page.stat().st_size,
        "seconds": seconds,
    }
    (arguments.out / "page.json").write_text(json.dumps(document, indent=2) + "\n")
    return 0


def _explain_llama(page: Path) -> int:
    family, sizes = FULL_SIZE["Llama 3 70B"]
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": family, "architectures": ["LlamaForCausalLM"], **sizes}
        Path(folder, "config.json").write_text(json.dumps(config))
        return tpcompile_cli.main(["explain", folder, "--mesh", "tp=8", "--html", str(page)])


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
