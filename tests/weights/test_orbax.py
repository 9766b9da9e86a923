"""Folders that the real Orbax wrote."""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbn
from jbn._cli.main import main
from jbn._weights.formats.format import LIMIT_VARIABLE
from tests.weights.common import Holder, Net, as_variables, assert_holds, in_flax_form, refusal
from tests.weights.test_checkpoints import ADAM
from tests.weights.test_shards import one_line

pytestmark = pytest.mark.slow


@pytest.fixture
def ocp():
    import orbax.checkpoint

    return orbax.checkpoint


def save(ocp, path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}])
def test_a_train_state_with_metadata(ocp, tmp_path, options, capsys):
    tree = {**as_variables(), "opt_state": ADAM, "step": 3, "note": "best", "ema": None}
    path = save(ocp, tmp_path / "a", tree, **options)
    assert_holds(jbn.transfer(path, Net())[0], in_flax_form())
    assert main(["inspect", str(path)]) == 0
    assert "No problems in 1 layer" in capsys.readouterr().out


def test_an_nnx_state_that_was_sharded_over_devices(ocp, tmp_path):
    def build(value):
        return Holder(
            net=jbn.transfer(as_variables(int(value)), Net())[0],
            drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
            gain=nnx.Param(jnp.full(8, value, jnp.bfloat16)),
        )

    source = build(1.0)
    spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
    source.gain = nnx.Param(jax.device_put(source.gain[...], spread))
    model, _ = jbn.transfer(save(ocp, tmp_path / "a", nnx.state(source)), build(0.0))
    assert_holds(model.net, in_flax_form(1))
    np.testing.assert_array_equal(model.gain[...], 1)


@pytest.mark.parametrize("prefix", [None, "step"])
def test_a_managers_newest_finished_step(ocp, tmp_path, prefix):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave(as_variables(step)))
    name = f"{prefix}_" * bool(prefix)
    shutil.copytree(tmp_path / f"{name}9", tmp_path / f"{name}11.orbax-checkpoint-tmp-0")
    assert_holds(jbn.transfer(tmp_path, Net())[0], in_flax_form(10))
    assert_holds(jbn.transfer(tmp_path / f"{name}9", Net())[0], in_flax_form(9))
    shutil.copytree(tmp_path / f"{name}9", tmp_path / "best_1")
    assert "several series" in one_line(tmp_path)
    shutil.rmtree(tmp_path / "best_1")
    (tmp_path / f"{name}10" / "default" / "_METADATA").unlink()
    assert "damaged" in one_line(tmp_path)  # And not the step before it.


def test_several_items(ocp, tmp_path):
    items = {"model": as_variables(0), "ema": as_variables(1)}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, trees in enumerate([as_variables(), items]):
            saved = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
            manager.save(step, args=ocp.args.Composite(**saved, config=ocp.args.JsonSave({"a": 1})))
    assert_holds(jbn.transfer(tmp_path / "0", Net())[0], in_flax_form())
    assert "2 sets" in str(refusal(tmp_path, Net()))
    assert_holds(jbn.transfer(tmp_path, Net(), rename={"ema": ""})[0], in_flax_form(1))


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_each_file_cut_short_is_refused_or_not_needed(ocp, tmp_path, use_ocdbt):
    tree = {"params": {"kernel": np.random.default_rng(0).random((64, 64), np.float32)}}
    path, refused = save(ocp, tmp_path / "a", tree, use_ocdbt=use_ocdbt), 0
    for file in filter(lambda entry: entry.is_file(), list(path.rglob("*"))):
        whole = file.read_bytes()
        for content in (whole[: len(whole) // 2], None):
            file.unlink() if content is None else file.write_bytes(content)
            try:
                loaded, _ = jbn.transfer(path, jax.tree.map(np.zeros_like, tree))
                np.testing.assert_array_equal(loaded["params"]["kernel"], tree["params"]["kernel"])
            except jbn.TransferError as error:
                refused += 1
                assert "\n" not in str(error)
        file.write_bytes(whole)
    assert refused >= 6


@pytest.mark.exhaustive
def test_the_command_prints_one_line(ocp, tmp_path):
    path = save(ocp, tmp_path / "a", as_variables())
    (path / "manifest.ocdbt").write_bytes((path / "manifest.ocdbt").read_bytes()[:20])
    command = [sys.executable, "-m", "jbn", "inspect", str(path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_names_and_links_cannot_lead_out(ocp, tmp_path):
    path = save(ocp, tmp_path / "a", {"bias": np.ones(3)}, use_ocdbt=False)
    (path / "bias").rename(tmp_path / "bias")
    (path / "bias").symlink_to(tmp_path / "bias")
    assert "outside the checkpoint" in one_line(path)
    (path / "bias").unlink()
    metadata = (path / "_METADATA").read_text()
    for name in ("../bias", str(tmp_path / "bias")):
        (path / "_METADATA").write_text(metadata.replace('"bias"', json.dumps(name)))
        assert "outside the checkpoint" in one_line(path)


@pytest.mark.parametrize("field", ["shape", "chunks"])
def test_the_size_limit(ocp, tmp_path, monkeypatch, field):
    path = save(ocp, tmp_path / "a", {"bias": np.ones(3)}, use_ocdbt=False)
    header = path / "bias" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {field: [2**30]}))
    assert "over the limit" in one_line(path)
    monkeypatch.setenv(LIMIT_VARIABLE, "100")
    assert "limit of 100" in one_line(save(ocp, tmp_path / "b", as_variables()))
