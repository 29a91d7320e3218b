"""Results as a picture: a column for each kernel, over the number of tokens."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from bench.kernels.results import Result, Results, speedup


def plot(results: Results, path: Path) -> str:
    """Returns a line that says what it did."""
    timed = [result for result in results.cases.values() if "timings" in result and "rank" in result]
    if not timed:
        return "There is no plot, since no model's shape was timed."
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError:
        return "There is no plot, since matplotlib is not installed. `--show` draws it on another machine."

    kernels = list(dict.fromkeys(result["kernel"] for result in timed))
    ranks = dict.fromkeys(result["rank"] for result in timed)
    colours = {rank: f"C{index}" for index, rank in enumerate(ranks)}
    figure = Figure(figsize=(max(9, 1 + 2.4 * len(kernels)), 6.5), layout="constrained")
    panels = figure.subplots(2, len(kernels), sharex="col", sharey="row", squeeze=False)
    for kernel, (above, below) in zip(kernels, panels.T, strict=True):
        _draw(results, [result for result in timed if result["kernel"] == kernel], colours, above, below)
        above.set_title(kernel)
    panels[0, 0].set_ylabel("speedup over the fastest baseline")
    panels[1, 0].set_ylabel("% of the measured roofline")
    panels[1, 0].set_ylim(bottom=0)
    legend = [Line2D([], [], color=colour, label=rank) for rank, colour in colours.items()]
    styles = {
        "training": _style(True, False),
        "inference": _style(False, False),
        "variant": _style(True, True),
    }
    legend += [Line2D([], [], color="black", label=label, **style) for label, style in styles.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"One rank of Llama 3 in bf16 on {results.gpu}")
    figure.savefig(path, dpi=110)
    return f"The plot is {path}."


def _style(training: bool, alone: bool) -> dict[str, Any]:
    if alone:
        return {"linestyle": "none", "marker": "x"}
    return {"linestyle": "-", "marker": "o"} if training else {"linestyle": "--", "marker": "."}


def _draw(results: Results, timed: list[Result], colours: dict[str, str], above: Any, below: Any) -> None:
    lines = defaultdict(list)
    for result in sorted(timed, key=lambda result: result["tokens"]):
        lines[result["rank"], result["training"], result["variant"]].append(result)
    for (rank, training, variant), line in lines.items():
        tokens = [result["tokens"] for result in line]
        style = {"color": colours[rank], "linewidth": 1, **_style(training, bool(variant) and len(line) == 1)}
        above.plot(tokens, [speedup(result) for result in line], **style)
        shares = (results.share_of_roofline(result) for result in line)
        below.plot(tokens, [share and 100 * share for share in shares], **style)
    for panel, level in ((above, 1), (below, 100)):
        panel.axhline(level, color="grey", linewidth=0.8, zorder=0)
        panel.grid(alpha=0.25)
    counts = sorted({result["tokens"] for result in timed})
    below.set_xscale("log", base=2)
    below.set_xticks(
        counts, [f"{count // 1024}k" if count >= 1024 else count for count in counts], rotation=90
    )
    below.set_xlabel("tokens")
