import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jbn
from jbn._cli import digits, training
from jbn._cli.main import main
from tests.support import thinned

DTYPES = ["float32", "bfloat16", "float16"]


def jbn_command(*args, **environment):
    command = [sys.executable, "-m", "jbn", *args]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"jax: {jax.__version__}" in out
    assert f"{jax.device_count()} x {jax.default_backend()}" in out
    assert f"implementation: {'gpu' if jax.default_backend() == 'gpu' else 'portable'}" in out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--require tpu", "(?s)on tpu.*JAX runs on.*jbn info"),
        ("--devices 3", "multiple of --devices"),
        ("--devices 64", "JAX found"),
        ("--batch-size 5000", "1438 training images"),
        ("--weights absent.safetensors", "absent.safetensors"),
    ],
)
def test_finetune_refuses(args, message, capsys):
    assert main(["finetune", *args.split()]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("args", ["--steps 0", "--batch-size 1", "--seed -1", "--dtype int8"])
def test_flags_out_of_range(args, capsys):
    with pytest.raises(SystemExit):
        main(["finetune", *args.split()])
    assert f"argument {args.split()[0]}" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["finetune"]) == 2
    assert "jbn[examples]" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_no_network_and_no_cache(tmp_path):
    done = jbn_command(
        "finetune", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path)
    )
    assert done.returncode == 2
    assert "cannot be reached" in done.stderr and "--weights" in done.stderr
    assert "Traceback" not in done.stderr


def test_held_out_images_are_never_trained_on():
    train, held_out = digits.load(seed=3)
    assert len(train.labels) + len(held_out.labels) == 1797
    assert not {i.tobytes() for i in train.pixels} & {i.tobytes() for i in held_out.pixels}


def test_the_frozen_check_sees_one_flipped_bit():
    model = nnx.Sequential(
        jbn.nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    )
    before = training.freeze(model, ["layers/0"])
    assert len(before) == 4 and training.changed_since(model, before) == []
    model.layers[0].mean[...] = -np.zeros(2, np.float32)
    assert training.changed_since(model, before) == ["layers/0/mean"]
    with pytest.raises(ValueError, match="nothing to train"):
        training.freeze(model, ["*"])


def test_the_implementation_reaches_every_norm():
    model = nnx.eval_shape(lambda: training.build(None, "float32", "autodiff", seed=0))
    norms = [m for _, m in nnx.iter_graph(model) if isinstance(m, nnx.BatchNorm)]
    assert [norm.implementation for norm in norms] == ["autodiff"] * 20


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    thinned(
        [""], ["", "--as t4", "--as h100", *(f"--implementation gpu --dtype {d}" for d in DTYPES)]
    ),
)
def test_the_demo_reaches_its_accuracy(flags):
    done = jbn_command("finetune", *flags.split())
    assert done.returncode == 0, done.stderr
    assert "all 50 are bit-identical" in done.stdout
    assert ("run on a CPU" in done.stdout) == ("--as" in flags)
    last = re.fullmatch(r"held-out accuracy (\d+\.\d)%", done.stdout.splitlines()[-1])
    assert float(last[1]) >= 96


@pytest.mark.exhaustive
def test_data_parallel_on_simulated_devices_from_random_weights():
    flags = (
        "--devices 4 --steps 2 --batch-size 8 --dtype bfloat16 --weights none --freeze conv1,bn1"
    )
    done = jbn_command("finetune", *flags.split(), "--require", "cpu", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr
    assert "device: 4 x cpu" in done.stdout and "all 5 are bit-identical" in done.stdout
