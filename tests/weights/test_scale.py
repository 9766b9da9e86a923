"""Memory stays at the manual's figures, and work grows linearly."""

import contextlib
import cProfile
import pstats
import sys

import pytest

import jbn
from tests.support import cells
from tests.weights import measure

pytestmark = pytest.mark.exhaustive
ROWS = {".shards": "The same in four shards", ".h5": "`.weights.h5`", ".orbax": "Orbax"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
@pytest.mark.parametrize(("column", "dtype"), [(0, "float32"), (1, "float16")])
@pytest.mark.parametrize(
    "extension",
    [pytest.param(e, marks=pytest.mark.peers) if e == ".pt" else e for e in measure.FORMATS],
)
def test_peak_memory(tmp_path, extension, column, dtype):
    if extension == ".pt":
        pytest.importorskip("torch")
    path = measure.write(tmp_path / f"resnet50{extension}", measure.resnet50(), dtype)
    row = ROWS.get(extension, f"`{extension}`")
    published = float(cells("docs/weights.md", "**Memory and time**", row)[column])
    # The manual gives one decimal, and resident memory varies from run to run.
    assert measure.peak_over_file_size(path) == pytest.approx(published, rel=0.1)


@pytest.mark.parametrize(
    ("options", "refused"),
    [({}, False), ({"where": "block*"}, False), ({"rename": {"": "a"}}, True)],
)
def test_ten_times_the_tensors_take_ten_times_the_calls(options, refused):
    def calls(count):
        source, target = measure.many_layers(count)
        outcome = pytest.raises(jbn.TransferError) if refused else contextlib.nullcontext()
        with cProfile.Profile() as profile, outcome:
            jbn.transfer(source, target, **options)
        return pstats.Stats(profile).total_calls

    calls(1)  # Fills the caches.
    assert calls(10 * measure.RESNET50_NORMS) < 11 * calls(measure.RESNET50_NORMS)


@pytest.mark.parametrize("extension", [".shards", ".keras", ".orbax"])
def test_the_same_for_each_kind_of_checkpoint(tmp_path, extension):
    def calls(count):
        _, target = measure.many_layers(count)
        path = measure.write(tmp_path / f"{count}{extension}", target)
        with cProfile.Profile() as profile:
            jbn.transfer(path, target)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) < 11 * calls(20)
