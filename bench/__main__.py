"""`python -m bench COMMAND`."""

import argparse
import importlib
import sys

# Each module has a one-line docstring, `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "gpu": "bench.gpu.command",
    "cost": "bench.cost",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, path in COMMANDS.items():
        module = importlib.import_module(path)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
