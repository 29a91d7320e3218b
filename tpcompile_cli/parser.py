"""The commands and their flags."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from . import axes, outputs, values

HARDWARE = ("h100", "h200", "a100", "b200", "cpu")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")

    def switch(self, flag: str, meaning: str) -> None:
        self.add_argument(flag, action="store_true", help=meaning)

    def choice(self, flag: str, choices: Sequence[str], meaning: str, **more: Any) -> None:
        """The first choice is the default."""
        meaning += f" (default: {choices[0]})"
        self.add_argument(flag, choices=choices, default=choices[0], help=meaning, **more)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tpcompile", description="Shards an unedited Transformer across devices.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,explain,verify,rules}")
    for name, add_flags, summary in (
        ("demo", _demo, "train a small Transformer on several ranks, and check it against one"),
        (
            "explain",
            _explain,
            "show a model's collectives, kernels, memory and time on a mesh, without a GPU",
        ),
        ("verify", _verify, "run a model sharded and unsharded, and name the first op that differs"),
        ("rules", _rules, "run every sharding rule sharded and unsharded, and list the ops that have none"),
    ):
        add_flags(commands.add_parser(name, help=summary, description=add_flags.__doc__))
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(words)
    if (changes := getattr(arguments, "versus", None)) is not None:
        # The second run has the first one's flags, overridden by those after --versus.
        arguments.versus = parser.parse_args(words[: -len(changes) - 1] + changes)
        if not changes or arguments.versus.versus is not None:
            parser.error("give --versus once, and after it the flags that differ, such as --mesh tp=4")
    sides = [side for side in (arguments, getattr(arguments, "versus", None)) if side and "mesh" in side]
    for problem in filter(None, [*map(axes.find_mistake, sides), outputs.find_overwrite(arguments)]):
        commands.choices[arguments.command].error(problem)
    return arguments


def _demo(parser: _Parser) -> None:
    for flag, kind, default, meaning in (
        ("--ranks", values.processes, 2, "how many processes to start"),
        ("--steps", values.positive, 12, "training steps"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} (default: {default})")


def _explain(parser: _Parser) -> None:
    """Compiles a model for a mesh in this one process, with no GPU and no weights, and says what each rank
    would do: its collectives, kernels, memory and time."""
    _scenario(parser, "1 for each replica", "2048, or the model's limit", "the model's own")
    parser.choice("--hardware", HARDWARE, "what the estimates are for", type=lambda x: x.strip().lower())
    parser.switch("--every-layer", "compile every layer of a deep model, not just a few")
    parser.switch("--all", "show every row, and not only those that fit a screen")
    for flag, meaning in (
        ("--why", "trace a value's layout to its annotation"),
        ("--grid", "draw which ranks hold a value"),
    ):
        meaning += ": a parameter, a module, file.py:line or a node of the graph"
        parser.add_argument(flag, metavar="VALUE", action="append", default=[], help=meaning)
    parser.add_argument("--json", metavar="FILE", type=values.output_file, help="write everything as JSON")
    parser.add_argument("--html", metavar="FILE", type=values.output_file, help="write the graph as a page")
    parser.add_argument(
        "--versus",
        nargs=argparse.REMAINDER,
        help="compare with a run that differs by the flags after this, as in --versus --mesh dp=2,tp=4",
    )


def _verify(parser: _Parser) -> None:
    """Runs one step of a model with random weights twice: sharded, on ranks that it starts, and unsharded.
    Names the first op whose value or gradient differs, and then exits with 1."""
    dtype = "float32, which shows the smallest errors; for a function, its own"
    _scenario(parser, "2 for each replica", "32", dtype)
    parser.add_argument("--layers", metavar="N", type=values.positive, help="keep only the first N layers")
    parser.add_argument(
        "--config",
        metavar="KEY=VALUE",
        type=values.config_change,
        action="append",
        default=[],
        help="change a Hugging Face config, as in vocab_size=1024. May be repeated",
    )
    parser.switch("--dynamic", "compile for all sizes, which pads split lengths")
    parser.choice("--kernels", ("auto", "triton", "torch"), "triton also runs them on a CPU, interpreted")
    parser.choice("--overlap", ("auto", "always", "off"), "always splits the tokens into parts that overlap")
    parser.choice("--transport", ("auto", "peer", "process_group"), "what carries the collectives")
    meaning = "inductor adds a run of its code, to compare with the unsharded model"
    parser.choice("--codegen", ("eager", "inductor"), meaning)


def _rules(parser: _Parser) -> None:
    parser.switch(
        "--opinfo", "use PyTorch's samples of all its ops, which takes minutes and needs expecttest"
    )


def _scenario(parser: _Parser, batch: str, length: str, dtype: str) -> None:
    """The flags that `explain` and `verify` share. The arguments are their defaults, in words."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=values.model,
        help="a Hugging Face name, folder or config.json (only the config is read), or file.py:function",
    )
    parser.add_argument(
        "--mesh",
        type=values.mesh,
        required=True,
        help="such as tp=8 or dp=64,tp=8. The axis tp, or else the last without a role, splits the weights. "
        "Other axes without a role split the batch",
    )
    for role, meaning in axes.MEANINGS.items():
        flag = axes.flag_of(role)
        parser.add_argument(flag, metavar="AXES", type=values.axis_names, default=(), help=meaning)
    parser.add_argument(
        "--plan", metavar="FILE", type=values.input_file, help="a plan in JSON or YAML (default: inferred)"
    )
    parser.switch("--sequence-parallel", "split the tokens where the features are not split")
    for flag, kind, default, meaning in (
        ("--batch", values.positive, batch, "sequences in a step, over the whole mesh"),
        ("--length", values.positive, length, "tokens in a sequence"),
        ("--dtype", values.dtype, dtype, "bfloat16, float16, float32 or float64"),
    ):
        parser.add_argument(flag, type=kind, help=f"{meaning} (default: {default})")
    parser.switch("--inference", "forward only, without gradients")
    parser.switch("--loss-only", "compile a function that returns only the loss")
    parser.switch("--trust-remote-code", "let code from the model's repository run")
