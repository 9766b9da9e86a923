"""`jbn inspect`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from jbn._cli.main import main
from tests.weights.common import as_variables, state_dict
from tests.weights.test_bad_files import LFS
from tests.weights.test_checkpoints import ADAM, save


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(entries, *flags, extension=".safetensors"):
        code = main(["inspect", str(save(tmp_path / f"model{extension}", entries)), *flags])
        return code, capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_healthy_checkpoint(inspect):
    source = state_dict() | {"ln.weight": np.ones(3), "ln.bias": np.ones(3), "mean": np.ones(3)}
    code, output = inspect(source)
    assert (code, output.err) == (0, "")
    assert output.out.splitlines()[1].split()[:2] == ["bn", "3"]
    assert "No problems in 1 layer" in output.out

    code, output = inspect(source, "--json")
    report = strict_json(output.out)
    assert (code, report["format_version"], report["problems"]) == (0, 1, [])
    assert report["layers"] == [
        {
            "path": "bn",
            "channels": 3,
            "dtype": "float32",
            "max_abs_mean": np.abs(source["bn.running_mean"]).max(),
            "min_var": source["bn.running_var"].min(),
            "median_var": np.median(source["bn.running_var"]),
            "max_var": source["bn.running_var"].max(),
        }
    ]


@pytest.mark.parametrize(
    ("entries", "extension", "paths"),
    [
        ({**as_variables(), "opt_state": ADAM, "step": 3}, ".msgpack", ["bn"]),
        ({"a/moving_mean": np.ones(2), "a/moving_variance": np.ones(2)}, ".npz", ["a"]),
        ({"ema": state_dict(), "model": state_dict()}, ".msgpack", ["ema/bn", "model/bn"]),
    ],
)
def test_each_frameworks_names(inspect, entries, extension, paths):
    code, output = inspect(entries, "--json", extension=extension)
    assert (code, [layer["path"] for layer in strict_json(output.out)["layers"]]) == (0, paths)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"bn.running_var": np.array([1, -1e-3, 1])}, "negative_variance"),
        ({"bn.running_var": np.full(3, np.nan)}, "non_finite"),
        ({"bn.running_mean": np.array([0, np.inf, 0])}, "non_finite"),
        ({"bn.running_mean": np.zeros(3), "bn.running_var": np.ones(3)}, "never_updated"),
        ({"bn.running_var": np.ones(3, np.float16)}, "low_precision"),
        ({"bn.running_var": None}, "incomplete"),
        ({"bn.running_mean": None}, "incomplete"),
        ({"bn.running_mean": None, "bn.running_var": None}, "incomplete"),
        ({"bn.running_var": np.ones(2)}, "incomplete"),
    ],
)
def test_a_problem_gives_exit_code_1(inspect, change, kind):
    source = {name: value for name, value in (state_dict() | change).items() if value is not None}
    code, output = inspect(source)
    assert code == 1
    assert f"{kind}:" in output.out
    code, output = inspect(source, "--json")
    problems = strict_json(output.out)["problems"]
    assert (code, [(p["path"], p["kind"]) for p in problems]) == (1, [("bn", kind)])


def test_a_checkpoint_without_statistics_is_not_called_healthy(inspect):
    code, output = inspect({"params": as_variables()["params"]}, extension=".msgpack")
    assert (code, output.out) == (2, "")
    assert "no running statistics" in output.err


@pytest.mark.parametrize("content", [None, b"", LFS, b"\x50\0\0\0\0\0\0\0{", b"PK\x03\x04"])
@pytest.mark.parametrize("extension", [".safetensors", ".npz", ".msgpack", ".pt"])
def test_a_bad_file_gives_one_line_and_exit_code_2(tmp_path, capsys, content, extension):
    path = tmp_path / f"model{extension}"
    if content is not None:
        path.write_bytes(content)
    assert main(["inspect", str(path), "--json"]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert len(output.err.splitlines()) == 1
    assert path.name in output.err


@pytest.mark.exhaustive
def test_as_a_program(tmp_path):
    path = tmp_path / "model.ckpt"
    path.write_bytes(LFS)
    command = [sys.executable, "-m", "jbn", "inspect", str(path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
