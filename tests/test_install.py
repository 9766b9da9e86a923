"""The package as users get it: built, and installed with no extras outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import thinned

BOTH_LAYERS = """
import jax, jbn
from flax import nnx
x = jax.numpy.array([[1.0], [3.0]])
linen = jbn.linen.BatchNorm(False).init_with_output(jax.random.key(0), x)[0]
print(*(y.round().ravel().tolist() for y in (jbn.nnx.BatchNorm(1, rngs=nnx.Rngs(0))(x), linen)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("check", thinned(["--help"], ["--help", "--require=cpu"]))
def test_a_wheel_works_without_extras(check, tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    uv = [sys.executable, "-m", "uv"]
    run(*uv, "build", "--wheel", "--out-dir", tmp_path, Path(__file__).parents[1])
    (wheel,) = tmp_path.glob("jbn-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "jbn/py.typed" in archive.namelist()
    run(*uv, "venv", "--python", sys.executable, "env")
    run(*uv, "pip", "install", "--python", "env/bin/python", wheel)
    assert run(tmp_path / "env/bin/python", "-c", BOTH_LAYERS) == "[-1.0, 1.0] [-1.0, 1.0]\n"
    assert "implementation:" in run(tmp_path / "env/bin/jbn", "info")
    run(tmp_path / "env/bin/jbn", "check", check)
    assert "jbn[examples]" in run(tmp_path / "env/bin/jbn", "finetune", status=2)
