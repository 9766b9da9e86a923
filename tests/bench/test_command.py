import json
import os
import signal
from pathlib import Path

import pytest

from jbn._bench import cases, programs, results, targets
from jbn._bench.layers import Layer
from jbn._bench.worker import Device, Worker
from jbn._cli import bench
from jbn._cli.main import main

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("format_1.json")
SMALL = Layer((512, 512))


@pytest.mark.exhaustive
def test_a_run_is_stored_and_shown_again(tmp_path, capsys):
    file = tmp_path / "run.json"
    flags = "--only 512x1024 --dtype float16 --repeats 2 --skip torch flax-accurate --seconds 500"
    assert main(["bench", *flags.split(), "--json", str(file)]) == 0
    table = capsys.readouterr().out
    rows = json.loads(file.read_text())["rows"]
    assert [row["candidate"] for row in rows] == ["jbn", "flax", "copy"] * 2
    assert {row["direction"] for row in rows} == {"forward", "forward+backward"}
    assert all(row["seconds"] and row["bandwidth_share"] for row in rows)
    assert main(["bench", "--load", str(file), "--plot", str(tmp_path / "run.png")]) == 0
    assert capsys.readouterr().out == table
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_it_stops_when_the_time_is_over(capsys):
    assert main(["bench", "--only", "ResNet", "--seconds", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rows"] == [] and "Stopped" in err


def test_each_case_is_saved_before_the_next_and_jbns_faults_set_the_status(tmp_path, monkeypatch):
    file, saved = tmp_path / "run.json", []

    def measure(self, case, repeats, skip):
        saved.append(len(results.load(file).rows) if file.exists() else 0)
        yield results.Row(case.label, case.dtype, "forward", name, problem="failed")

    monkeypatch.setattr(Worker, "start", lambda self: Device("cpu", "a mock"))
    monkeypatch.setattr(Worker, "stop", lambda self: None)
    monkeypatch.setattr(Worker, "measure", measure)
    for name, status in (("torch", 0), ("jbn", 1)):  # noqa: B007
        assert main(["bench", "--only", "x7x7x", "--json", str(file)]) == status
    assert saved == [0, 1, 2, 1]


@pytest.mark.exhaustive
def test_a_candidate_that_kills_the_process_becomes_a_row(monkeypatch):
    worker, receive = Worker(None), Worker._receive

    def killing(self):
        message = receive(self)
        if message == ("forward+backward", "jbn"):
            os.kill(self.process.pid, signal.SIGKILL)
        return message

    monkeypatch.setattr(Worker, "_receive", killing)
    try:
        worker.start()
        rows = list(worker.measure(SMALL, 1, frozenset(["torch", "flax", "flax-accurate"])))
    finally:
        worker.stop()
    assert [(row.candidate, row.problem) for row in rows] == [
        ("jbn", "killed, probably out of memory"),
        ("copy", None),
        ("copy", None),
    ]


def test_a_short_run_starts_with_one_case_of_each_kind():
    every = cases.standard(256, 224, "bfloat16")
    ordered = cases.most_telling_first(every)
    assert sorted(map(str, ordered)) == sorted(map(str, every))
    assert [case.label for case in ordered[:4]] == [
        "256x112x112x64 +relu",
        "256x56x56x64",
        "256x56x56x256 +residual +relu",
        "ResNet-50 256x224x224 all trainable",
    ]


def test_every_candidate_can_be_left_out():
    every = cases.standard(2, 32, "float32")
    names = {name for case in (every[0], every[14]) for name in programs.functions(case, "forward")}
    assert names | {"copy", "torch", "torch-compile"} == set(bench.CANDIDATES)


def test_the_bound_is_the_slower_of_bytes_and_arithmetic():
    h100 = targets.CARDS["h100"]
    assert h100.least_seconds(3352 * 10**9, 10**12, "bfloat16") == pytest.approx(1)
    assert h100.least_seconds(3352 * 10**9, 990 * 10**12, "float32") == pytest.approx(2)


def test_format_1_opens_whole(capsys):
    assert json.loads(results.load(STORED).to_json()) == json.loads(STORED.read_text())
    assert main(["bench", "--load", str(STORED)]) == 0
    out = capsys.readouterr().out
    assert "byte counts, not timings" in out and "0.800" in out


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("800", '"800"'),
        ("800", "-1"),
        ("800", "NaN"),
        ("800", "true"),
        ("800", "9" * 400),
        ('"jbn",', "null,"),
        ('"h100"', "null"),
        ('"traffic"', '"\\u001b[2J"'),
        ('{"jbn": "0.1.0"}', "[]"),
        ('"0.1.0"', "{}"),
        ('"rows": [', '"rows": [null,'),
        ('"passes"', '"\\u001b[2J\\n"'),
        ('"format": 1', '"format": "\\u001b[2J"'),
        ('"h100"', "[" * 100_000 + "]" * 100_000),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_file_gets_one_line(old, new, tmp_path, capsys):
    file = tmp_path / "run.json"
    file.write_text(STORED.read_text().replace(old, new))
    assert main(["bench", "--load", str(file)]) == 2
    out, err = capsys.readouterr()
    assert not out and "was not written by" in err and err[:-1].isprintable()


def test_no_escape_code_in_a_file_is_printed(tmp_path, capsys):
    text, file = STORED.read_text(), tmp_path / "run.json"
    for word in ("h100", "0.1.0", "made up", "float32", "forward", "jbn"):
        text = text.replace(word, word + "\\u001b[2J\\u009b$^$[/b]")
    file.write_text(text)
    assert main(["bench", "--load", str(file), "--plot", str(tmp_path / "run.svg")]) == 0
    assert capsys.readouterr().out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        pytest.param(["--only", "alexnet"], "matches none", marks=pytest.mark.slow),
        (["--json", "no/such/folder/x.json"], "Cannot write"),
        (["--plot", "x.txt"], ".png"),
        (["--load", __file__], "was not written by"),
    ],
)
def test_refusals(args, message, capsys):
    assert main(["bench", *args]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_data_that_does_not_fit_becomes_a_row_and_the_next_case_gets_a_new_process():
    worker = Worker(None)
    try:
        worker.start()
        first = worker.process.pid
        rows = worker.measure(Layer((2**31 - 1, 2**14)), 1, frozenset())
        assert {row.problem for row in rows} == {"out of memory"}
        assert worker.process.pid != first and worker.process.is_alive()
    finally:
        worker.stop()
