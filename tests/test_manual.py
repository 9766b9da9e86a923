"""Every example in the docstrings, the README and the manual runs."""

import doctest
import importlib
import json
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from jbn._bench import results
from jbn._bench.families import FAMILIES
from tests.support import cells

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (slow|peers) -->\n+)?```python\n(.*?)^```", re.M | re.S)


def _runs():
    """Yields one run for each page, and one more for each kind of marked block that it has."""
    for page in PAGES:
        kinds = sorted({mark for mark, _ in BLOCK.findall(page.read_text())})
        for mark in kinds:
            is_repeated = not mark and len(kinds) > 1  # The other runs have the plain blocks too.
            marks = getattr(pytest.mark, "exhaustive" if is_repeated else mark or "slow")
            yield pytest.param(page, mark, marks=marks, id=f"{page.name}{mark and '-'}{mark}")


@pytest.mark.parametrize(("page", "mark"), list(_runs()))
def test_page(page, mark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, (own, code) in enumerate(BLOCK.findall(page.read_text()), 1):
        if own in ("", mark):
            exec(compile(code, f"{page.name}, block {number}", "exec"), vars(module))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jbn", "jbn.nnx", "jbn.linen"])
def test_docstrings(name):
    package, runner = importlib.import_module(name), doctest.DocTestRunner()
    for public in set(package.__all__) - {"AnyParam"}:
        for test in doctest.DocTestFinder().find(getattr(package, public), public, globs={}):
            runner.run(test)
    inner = ["_bench", "_core", "_fusion", "_kernels", "_weights", "_porting"]
    folders = inner if name == "jbn" else [name.removeprefix("jbn.")]
    sources = [file.read_text() for f in folders for file in (ROOT / "jbn" / f).rglob("*.py")]
    assert (runner.failures, runner.tries) == (0, "".join(sources).count(">>> "))


@pytest.mark.slow
def test_the_readme_shows_what_its_first_example_prints(capsys):
    code = BLOCK.findall(PAGES[0].read_text())[0][1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# \w+: +(.*)", code, re.M)


@pytest.mark.parametrize("card", ["h100", "t4"])
def test_the_table_of_networks_shows_the_stored_run(card):
    rows = json.loads((ROOT / f"docs/results/{card}.json").read_text())["rows"]
    page = (ROOT / "docs/performance.md").read_text()
    networks = [row for row in rows if "x224x224" in row["case"]]
    figures = [
        f"{r['moved_bytes'] / 1e9:.1f} GB, {r['memory_bytes'] / 2**30:.2f} GiB" for r in networks
    ]
    page = page.replace(" GB | ", " GB, ")  # One table has a column for each of the two.
    assert figures and [text for text in figures if text not in page] == []


@pytest.mark.parametrize(("column", "file"), [(0, "t4-small"), (1, "h100")])
def test_the_table_of_small_networks_shows_the_stored_run(column, file):
    stored = results.load(ROOT / f"docs/results/{file}.json")
    for name in FAMILIES:
        rows = {row.candidate: row for row in stored.rows if row.case.startswith(name)}
        ours, flax = (
            np.array([stored.estimated_seconds(row), row.kernels, row.memory_bytes])
            for row in (rows["jbn"], rows["flax"])
        )
        cell = cells("docs/performance.md", "### What a usual network gains", name)[column]
        assert cell == ", ".join(f"{r:.2f}" for r in ours / flax)


def _ratio(file, field, case, dtype="", over="flax"):
    """Returns a figure of the one stored case that fits, as jbn's over another candidate's."""
    rows = results.load(ROOT / f"docs/results/{file}.json").rows
    fitting = [row for row in rows if re.match(case, row.case) and dtype in ("", row.dtype)]
    (ours,), (other,) = ([r for r in fitting if r.candidate == name] for name in ("jbn", over))
    return getattr(ours, field) / getattr(other, field)


def _cpu_timings(row):
    """Returns a row's figures for the stored run, which is the first of each cell."""
    both_runs = cells("docs/performance.md", "## Timings on a CPU", row)
    return [cell.split(",")[0] for cell in both_runs]


@pytest.mark.parametrize("name", ["ResNet-50", "MobileNetV2"])
@pytest.mark.parametrize(("row", "case"), [("training", "all trainable"), ("inference",) * 2])
def test_the_timings_of_networks_show_the_stored_run(name, row, case):
    case = f"{name} .* {case}"
    assert _cpu_timings(f"{name}, {row}") == [
        f"{_ratio('cpu', 'seconds', case):.2f}",
        f"{_ratio('cpu', 'seconds', case, over='torch'):.2f}",
        f"{_ratio('cpu', 'compile_seconds', case):.1f}",
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_timings_of_small_networks_show_the_stored_run(name):
    assert _cpu_timings(name) == [
        f"{_ratio('cpu', 'seconds', f'{name} .* network'):.2f}",
        f"{_ratio('cpu', 'seconds', f'{name} .* inference'):.2f}",
        f"{_ratio('cpu', 'compile_seconds', f'{name} .* network'):.1f}",
    ]


@pytest.mark.parametrize(
    ("row", "field", "large_file", "small_file"),
    [
        ("CPU, float32", "seconds", "cpu", "cpu"),
        ("T4, float32", "moved_bytes", "t4", "t4-small"),
        ("T4, float16", "moved_bytes", "t4", None),
        ("H100, bfloat16", "moved_bytes", "h100", "h100"),
    ],
)
def test_the_readmes_gains_show_the_stored_runs(row, field, large_file, small_file):
    dtype = row.partition(", ")[2]
    _, resnet, mobilenet, others = cells("README.md", "## What it gains", row)
    for name, cell in {"ResNet-50": resnet, "MobileNetV2": mobilenet}.items():
        assert cell == f"{_ratio(large_file, field, f'{name} .* all trainable', dtype):.2f}"
    if small_file:
        small = [_ratio(small_file, field, f"{name} .* network") for name in FAMILIES]
        low, median, high = np.quantile(small, [0, 0.5, 1])
        assert others == f"{low:.2f} to {high:.2f}; the median is {median:.2f}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
