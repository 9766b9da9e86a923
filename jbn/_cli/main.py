"""The `jbn` command."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

from jbn._cli import bench, check, finetune, info, inspect
from jbn._kernels.machines import compiling_for
from jbn._version import __version__

_COMMANDS = {"finetune": finetune, "check": check, "bench": bench, "inspect": inspect, "info": info}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Exit status 2 means that it could not do its job."""
    parser = argparse.ArgumentParser(prog="jbn", description="Batch normalization for JAX.")
    parser.add_argument("--version", action="version", version=f"jbn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or name).splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    card = getattr(args, "card", None)
    try:
        with compiling_for(card) if card else contextlib.nullcontext():
            return _COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"jbn {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
