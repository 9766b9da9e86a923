import json
from pathlib import Path

import numpy as np
import pytest

from jbn._bench import results, timing
from jbn._bench.layers import Layer
from jbn._bench.networks import MODES, Network
from jbn._cli.main import main

STORED = Path(__file__).with_name("format_1.json")


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(timing, "_has_torch", lambda: False)


def test_a_run_is_stored_and_shown_again(tmp_path, capsys, without_torch):
    file = tmp_path / "run.json"
    flags = ["--only", "128x1024", "--batch-size", "2", "--repeats", "2"]
    assert main(["bench", *flags, "--json", str(file)]) == 0
    table = capsys.readouterr().out
    rows = json.loads(file.read_text())["rows"]
    assert {row["candidate"] for row in rows} == {"jbn", "flax", "flax-accurate", "copy"}
    assert {row["direction"] for row in rows} == {"forward", "forward+backward"}
    assert main(["bench", "--load", str(file), "--plot", str(tmp_path / "run.png")]) == 0
    assert capsys.readouterr().out == table
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_format_1_opens_whole(capsys):
    assert json.loads(results.load(STORED).to_json()) == json.loads(STORED.read_text())
    assert main(["bench", "--load", str(STORED)]) == 0
    out = capsys.readouterr().out
    assert "byte counts, not timings" in out and "0.800" in out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--only", "vgg"], "matches none"),
        (["--json", "no/such/folder/x.json"], "Cannot write"),
        (["--plot", "x.txt"], ".png"),
        (["--load", __file__], "was not written by"),
    ],
)
def test_refusals(args, message, capsys):
    assert main(["bench", *args]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_wrong_candidate_is_not_timed(wrong):
    def giving(value):
        return timing.Candidate(lambda: (np.full(3, value), ()), None, lambda r: [r[0]], {})

    with pytest.raises(FloatingPointError, match="jbn and flax disagree"):
        timing.check_agreement(Layer((2, 2)), {"flax": giving(1.0), "jbn": giving(wrong)})


@pytest.mark.peers
@pytest.mark.parametrize(
    "case",
    [
        Layer((4, 9, 9, 8), residual=True),
        Layer((4, 8, 5), "bfloat16", axis=1),
        Network(MODES[2], 4, 64, "float32"),
    ],
    ids=lambda case: case.label,
)
def test_pytorch_computes_the_same_cases(case):
    assert {"jbn", "flax", "torch"} <= {row.candidate for row in timing.measure(case, repeats=1)}
