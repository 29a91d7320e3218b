"""`python -m bench COMMAND`."""

import argparse
import importlib
import sys

# Each module has a one-line docstring, `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "kernels": "bench.kernels.command",
    "gpu": "bench.gpu.command",
    "launch": "bench.launch",
    "forecast": "bench.forecast",
    "cost": "bench.cost",
    "page": "bench.page",
    "block": "bench.block",
    "memory": "bench.memory",
    "activations": "bench.context.activations",
    "longest": "bench.context.longest",
    "experts": "bench.experts",
    "plans": "bench.plans",
    "optimizer": "bench.optimizer",
    "soak": "bench.soak",
    "fine-tune": "bench.fine_tune",
    "families": "bench.families.command",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Only the command that runs is imported, so another's slow or missing imports do not matter.
    for name in [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS:
        module = importlib.import_module(COMMANDS[name])
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
