"""Peak memory and time of `jbn.transfer`. Run `python -m tests.weights.measure` on Linux."""

import importlib
import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from flax import nnx

import jbn
from tests.weights.common import Holder
from tests.weights.test_checkpoints import save

RESNET50_NORMS = 53


def resnet50():
    return nnx.eval_shape(lambda: jbn.models.resnet50(rngs=nnx.Rngs(0)))


def write_resnet50(path, dtype):
    """Saves a checkpoint with the tensors of ResNet-50, in PyTorch's names."""
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    entries = {}
    for keys, leaf in jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(resnet50()))):
        *parents, name = (str(key.key) for key in keys)
        shape = leaf.shape[:-3:-1] + leaf.shape[:-2]
        values = np.random.default_rng(0).random(shape, np.float32).astype(dtype)
        entries[".".join([*parents, names.get(name, name)])] = values
    if path.suffix == ".pt":
        import torch

        torch.save({name: torch.from_numpy(values) for name, values in entries.items()}, path)
    elif path.suffix == ".npz":
        np.savez(path, **entries)
    else:
        save(path, entries)


def peak_over_file_size(path):
    """How far one transfer raises the resident memory of a new process, result included."""
    command = [sys.executable, "-m", "tests.weights.measure", str(path)]
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return int(result.stdout) / path.stat().st_size


def _print_peak(path):
    def status(field):
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    if path.endswith(".pt"):
        importlib.import_module("torch")
    target = resnet50()
    before = status("VmRSS")
    jbn.transfer(path, target)
    print(status("VmHWM") - before)


def many_layers(count):
    """A wrapped state dict with six tensors for each of `count` blocks, and its abstract model."""

    def build():
        conv, norm = nnx.Conv(8, 8, (3, 3), use_bias=False, rngs=nnx.Rngs(0)), nnx.BatchNorm
        return Holder(conv=conv, bn=norm(8, rngs=nnx.Rngs(0)))

    shapes = {"conv.weight": (8, 8, 3, 3), "bn.num_batches_tracked": ()}
    shapes |= {f"bn.{name}": (8,) for name in ("weight", "bias", "running_mean", "running_var")}
    source = {
        f"module.block{i}.{name}": np.ones(shape, np.float32)
        for i in range(count)
        for name, shape in shapes.items()
    }
    graph, state = nnx.split(nnx.eval_shape(build))
    blocks = {f"block{i}": nnx.merge(graph, jax.tree.map(lambda x: x, state)) for i in range(count)}
    return source, Holder(**blocks)


def _main(folder):
    for extension in (".safetensors", ".npz", ".msgpack", ".pt"):
        for dtype in ("float32", "float16"):
            write_resnet50(path := folder / f"resnet50{extension}", dtype)
            print(f"{extension} {dtype}: peak {peak_over_file_size(path):.2f} times the file")
    for factor in (1, 10):
        source, target = many_layers(factor * RESNET50_NORMS)
        path, seconds = save(folder / "many.safetensors", source), []
        for _ in range(5):
            start = time.process_time()
            jbn.transfer(path, target)
            seconds.append(time.process_time() - start)
        print(f"{len(source)} tensors: {min(seconds):.2f} CPU seconds")


if __name__ == "__main__":
    if sys.argv[1:]:
        _print_peak(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            _main(pathlib.Path(name))
