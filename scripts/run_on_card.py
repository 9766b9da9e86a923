"""Checks, tests and times jbn on a rented GPU that has no network, within a time limit.

It runs from the checkout and installs nothing. The machine needs JAX, Flax's dependencies, pytest
with xdist, hypothesis, chex, scikit-learn, safetensors and tqdm, and PyTorch for its rows. Flax
itself and the weights come from the folder that `pack_for_card.py` filled.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GRACE = 15  # seconds that a benchmark gets to start and to print, beyond its `--seconds`


class Runner(NamedTuple):
    """Runs Python modules, each with its output in a file of `out`."""

    out: Path
    environment: dict[str, str]

    def run(self, name: str, seconds: float, *args: object) -> bool:
        """Runs one step for at most that long, reports how it ended, and says if it passed."""
        start, file = time.monotonic(), self.out / f"{name}.txt"
        with file.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, args)],
                cwd=ROOT,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its own children can be ended with it
            )
        try:
            outcome = f"FAILED with status {code}" if (code := process.wait(seconds)) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "OUT OF TIME"
        last = file.read_text(errors="replace").strip().rpartition("\n")[2]
        line = f"{name}: {outcome} after {time.monotonic() - start:.0f} s: {last}"
        print(line, flush=True)
        with (self.out / "summary.txt").open("a") as summary:
            print(line, file=summary)
        return outcome == "ok"

    def bench(self, name: str, seconds: float, *flags: object) -> bool:
        """Runs `jbn bench` for that long."""
        limit = ["--seconds", max(int(seconds) - GRACE, 1), "--json", self.out / f"{name}.json"]
        return self.run(name, seconds, "jbn", "bench", *limit, *flags)


def run_all(runner: Runner, weights: Path, seconds: int, rehearse: bool) -> bool:
    """The three checks side by side, and then the timings with the card to themselves."""
    end = time.monotonic() + seconds
    platform = ["--require", "cpu" if rehearse else "gpu"]
    small_run = ["--steps", 3, "--batch-size", 8] * rehearse
    small_bench = ["--batch-size", 2, "--repeats", 2] * rehearse
    checks = {
        "check": ["jbn", "check", *platform],
        "tests": [
            *("pytest", "-q", "-m", "gpu and not exhaustive"),
            *("-p", "xdist.plugin", "-p", "no:cacheprovider"),
            *("-n", 0 if rehearse else 6, "--ignore=tests/weights"),
        ],
        "finetune": [
            *("jbn", "finetune", "--implementation", "gpu", "--dtype", "bfloat16"),
            *("--weights", weights, *platform, *small_run),
        ],
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        passed = list(pool.map(lambda name: runner.run(name, 0.4 * seconds, *checks[name]), checks))
    # PyTorch reaches cuDNN in float16, and not in bfloat16.
    layers = ["--layers", "--dtype", "bfloat16", "float16", "--skip", "flax-accurate"]
    passed.append(runner.bench("layers", 0.55 * (end - time.monotonic()), *layers, *small_bench))
    # Each of these would take a minute or more to compile.
    slow = ["torch-compile", "jbn-convert", "jbn-recompute", "flax-checkpoint"]
    networks = ["--only", "ResNet", "--skip", *slow]
    passed.append(runner.bench("networks", end - time.monotonic(), *networks, *small_bench))
    return all(passed)


def main() -> int:
    """Returns 1 if a step failed or ran out of time."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the folder for the results")
    add("--packed", type=Path, default=ROOT / ".card", help="what pack_for_card.py filled (.card)")
    add("--seconds", type=int, default=560, help="for everything (%(default)s)")
    add("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    args = parser.parse_args()
    wheels, weights = list(args.packed.glob("flax-*.whl")), args.packed / "model.safetensors"
    if len(wheels) != 1 or not weights.is_file():
        parser.error(f"{args.packed} lacks the Flax wheel or the weights: run pack_for_card.py")
    args.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as site, zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(site)
        search = [site, str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the card.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A stray plugin's warning would be an error.
            **({"JAX_PLATFORMS": "cpu"} if args.rehearse else {}),
        }
        runner, start = Runner(args.out.resolve(), environment), time.monotonic()
        # `jbn info` starts the summary. If JAX or Flax does not work, nothing else will.
        if not runner.run("summary", 0.2 * args.seconds, "jbn", "info"):
            return 1
        left = args.seconds - round(time.monotonic() - start)
        return 0 if run_all(runner, weights.resolve(), left, args.rehearse) else 1


if __name__ == "__main__":
    sys.exit(main())
