import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def _shows_a_plot(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return any("image/png" in output.get("data", {}) for output in outputs)


def test_they_are_stored_small_with_their_plots_and_one_first_cell():
    stored = [json.loads(path.read_text()) for path in NOTEBOOKS]
    assert len(stored) == 4 and all(map(_shows_a_plot, stored))
    assert len({"".join(notebook["cells"][0]["source"]) for notebook in stored}) == 1
    assert max(path.stat().st_size for path in NOTEBOOKS) < 300_000


@pytest.mark.notebooks
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)
    assert _shows_a_plot(nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path), timeout=600))
