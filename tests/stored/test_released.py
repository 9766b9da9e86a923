"""What each release stored opens, and computes what it did then. `write.py` made the files."""

import inspect
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import chex
import flax
import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jbn
from tests.stored.models import FREEZES, LinenNet, NnxNet, X, step

PACKAGES = (jbn, jbn.nnx, jbn.linen, jbn.models)


@pytest.fixture(scope="module", params=["7947f86", "fc45e2e"])
def folder(request, tmp_path_factory):
    name = "flax-0.11.zip" if flax.__version__.startswith("0.11.") else "flax-0.12.zip"
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(Path(__file__).parent / request.param / name) as archive:
        archive.extractall(folder)
    return folder


def unpickle(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def assert_same_step(folder, name, stored):
    then = json.loads((folder / "steps.json").read_text())[name]
    for got, want in zip(step(stored), then, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    "name",
    [
        "state",
        *(f"nnx_{kind}" for kind in ("plain", "converted", "frozen", "folded")),
        *(f"linen_{kind}" for kind in ("plain", "layer", "converted", "frozen", "accumulating")),
    ],
)
def test_pickles(folder, name):
    assert_same_step(folder, name, pickle.loads(pickle.dumps(unpickle(folder, name))))


since_fc45e2e = pytest.mark.parametrize("folder", ["fc45e2e"], indirect=True)


@since_fc45e2e
@pytest.mark.parametrize(
    "name",
    ["nnx_domains", "nnx_warm_up", "nnx_half", "linen_domains", "linen_half", "linen_by_type"],
)
def test_pickles_with_the_newer_options(folder, name):
    test_pickles(folder, name)


@since_fc45e2e
def test_the_newer_reports(folder):
    assert "The models agree" in str(unpickle(folder, "comparison"))
    assert [row.name for row in unpickle(folder, "fusion")] == ["first", "second"]


@since_fc45e2e
@pytest.mark.parametrize("name", FREEZES)
def test_the_state_of_skip_frozen(folder, name):
    variables = unpickle(folder, "linen_plain")[1]
    model, params = jbn.linen.freeze(LinenNet(), **FREEZES[name]), variables["params"]
    tx = jbn.linen.skip_frozen(optax.adamw(0.1), model, call=lambda m: m.init(jax.random.key(0), X))
    pickled, want = (each[name] for each in unpickle(folder, "optimizer"))
    stored = serialization.msgpack_restore((folder / "optimizer.msgpack").read_bytes())[name]
    blank = tx.init(params)
    if name == "types":
        # It has moments for the frozen layers too. This is the step in CHANGELOG.md.
        kept = dict(jax.tree.leaves_with_path(stored))
        wanted = jax.tree.map_with_path(
            lambda path, _: kept[path], serialization.to_state_dict(blank)
        )
        states = [serialization.from_state_dict(blank, wanted)]
    else:
        states = [pickled, serialization.from_state_dict(blank, stored)]
    for state in states:
        chex.assert_trees_all_close(tx.update(params, state, params)[0], want, rtol=1e-5)


@since_fc45e2e
@pytest.mark.parametrize("name", ["globs", "norms"])
def test_a_train_state_goes_on_from_the_state_of_skip_frozen(folder, name):
    variables, want = unpickle(folder, "linen_plain")[1], unpickle(folder, "optimizer")[1][name]
    stored = serialization.msgpack_restore((folder / "optimizer.msgpack").read_bytes())[name]
    state = jbn.linen.TrainState.create(model=LinenNet(), variables=variables, tx=optax.adamw(0.1))
    state = state.freeze(**FREEZES[name])
    state = state.replace(opt_state=serialization.from_state_dict(state.opt_state, stored))
    got = jax.jit(lambda state: state.apply_gradients(grads=state.params).params)(state)
    chex.assert_trees_all_close(got, optax.apply_updates(state.params, want), rtol=0, atol=1e-6)


def test_the_state_of_an_unpickled_model_merges_with_a_frozen_graphdef(folder):
    model = NnxNet()
    jbn.nnx.freeze(model, ["stem", "first"])
    merged = nnx.merge(nnx.graphdef(model), nnx.state(unpickle(folder, "nnx_frozen")))
    assert_same_step(folder, "nnx_frozen", merged)


def test_an_unpickled_model_stays_frozen_when_more_is_frozen(folder):
    model = unpickle(folder, "nnx_frozen")
    before = jbn.nnx.frozen_paths(model)
    jbn.nnx.freeze(model, "body/bias")
    merged = nnx.merge(nnx.graphdef(NnxNet()), nnx.state(model))
    assert jbn.nnx.frozen_paths(model) == jbn.nnx.frozen_paths(merged) == ["body/bias", *before]


def test_the_tools_take_an_unpickled_model(folder):
    model = unpickle(folder, "nnx_frozen")
    assert len(jbn.nnx.frozen_paths(model)) == 6
    jbn.nnx.unfreeze(model)
    jbn.nnx.recalibrate(model, [X])
    assert not jbn.nnx.diagnose(model, X).problems


def test_reports(folder):
    assert unpickle(folder, "moments").count.tolist() == [6] * 4
    assert unpickle(folder, "diagnosis") == jbn.nnx.diagnose(NnxNet())
    assert unpickle(folder, "report") == jbn.transfer(NnxNet(), NnxNet())[1]


@pytest.mark.slow
def test_every_name_that_a_pickle_can_hold_loads_in_a_new_process(folder):
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    assert int(subprocess.check_output([sys.executable, "-c", code, folder / "names.pickle"])) >= 45


def test_public_names_show_their_source_and_functions_pickle_by_their_public_module():
    for package in PACKAGES:
        for name in set(package.__all__) - {"AnyParam"}:
            assert name in inspect.getsource(value := getattr(package, name))
            assert inspect.isclass(value) or b"._" not in pickle.dumps(value), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["msgpack", "orbax"])
def test_checkpoints(folder, kind):
    model = NnxNet()
    jbn.nnx.freeze(model, ["stem", "first"])
    blank = {
        "state": jbn.init_state(4),
        "nnx_frozen": nnx.to_pure_dict(nnx.state(model)),
        "linen_plain": LinenNet().init(jax.random.key(0), X),
    }
    if kind == "msgpack":
        trees = serialization.from_bytes(blank, (folder / "trees.msgpack").read_bytes())
    else:
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            trees = checkpointer.restore(folder / "orbax", blank)
    nnx.update(model, trees["nnx_frozen"])
    assert_same_step(folder, "state", trees["state"])
    assert_same_step(folder, "nnx_frozen", model)
    assert_same_step(folder, "linen_plain", (LinenNet(), trees["linen_plain"]))


def test_a_pickled_resnets_convolutions_open():
    assert pickle.loads(b"cjbn.models._small_maps\nconvolve\n.") is jax.lax.conv_general_dilated
