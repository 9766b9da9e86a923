"""Time jbn beside Flax and PyTorch, or count the bytes it would move on a GPU."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import jax

from jbn._bench import machine, report, results, targets
from jbn._cli.arguments import whole_number
from jbn._extras import require

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags."""
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--target", choices=targets.CARDS, help="compile for this GPU, and count bytes")
    source("--load", type=Path, metavar="FILE", help="show what --json stored, and measure nothing")
    add("--only", nargs="+", metavar="TEXT", help="the cases whose name contains one of these")
    add("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, else bfloat16")
    add(
        "--batch-size", type=whole_number(2), help="default: 8 on a CPU, 256 with --target, else 64"
    )
    add("--repeats", type=whole_number(1), default=15, help="timings of each (%(default)s)")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout")
    add("--plot", nargs="?", const="bench.png", metavar="FILE", help="draw the ratios (bench.png)")


def _measure(args: argparse.Namespace) -> results.Results:
    if args.target:
        # Keeps the CUDA plugin from looking for a card. It fails if JAX has already started.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_platforms", "cpu")
    # Leaves PyTorch some of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from jbn._bench import cases, programs, timing  # Flax is slow to import

    on_cpu = not args.target and jax.default_backend() == "cpu"
    if on_cpu:
        machine.keep_freed_memory()
    batch = args.batch_size or (8 if on_cpu else 256 if args.target else 64)
    dtype = args.dtype or ("float32" if on_cpu else "bfloat16")
    every = cases.standard(batch, 96 if on_cpu else 224, dtype, both_poolings=bool(args.target))
    chosen = [
        c for c in every if any(text.lower() in c.label.lower() for text in args.only or [""])
    ]
    if not chosen:
        raise ValueError(f"--only matches none of the cases: {'; '.join(c.label for c in every)}.")
    rows = []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.label}", file=sys.stderr, flush=True)
        rows += (
            programs.count_bytes(case, args.target)
            if args.target
            else timing.measure(case, args.repeats)
        )
    kind = "traffic" if args.target else "timing"
    return results.Results(kind, args.target or machine.hardware(), machine.versions(), rows)


def run(args: argparse.Namespace) -> int:
    """Measures and reports. Where to write is checked first, so that no run is lost."""
    for file in (args.json, args.plot):
        if file not in (None, "-") and (
            Path(file).is_dir() or not os.access(Path(file).parent, os.W_OK)
        ):
            raise OSError(f"Cannot write {file}: name a file in a folder that exists.")
    if args.plot:
        require("matplotlib", "`--plot`")
        if Path(args.plot).suffix.lower() not in _PLOT_FORMATS:
            raise ValueError(f"--plot is {args.plot}: expected one of {', '.join(_PLOT_FORMATS)}.")
    found = results.load(args.load) if args.load else _measure(args)
    print(found.to_json() if args.json == "-" else report.table(found))
    if args.json not in (None, "-"):
        Path(args.json).write_text(found.to_json() + "\n")
    if args.plot:
        report.plot(found).savefig(args.plot, dpi=110)
    return 0
