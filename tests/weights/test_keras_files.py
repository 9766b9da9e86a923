"""Files that the real Keras wrote."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from flax import nnx

import jbn
from jbn._cli.main import main
from tests.weights.common import IMAGES, Holder, Net, refusal
from tests.weights.test_bad_files import one_line
from tests.weights.test_keras import assert_close, keras_net, randomized

pytestmark = pytest.mark.peers
KINDS = [".keras", ".weights.h5", ".h5", ""]


def save(net, path, kind):
    path = path / f"model{kind}"
    net.save_weights(path) if kind == ".weights.h5" else net.save(path, **{} if kind else _FOLDER)
    return path


_FOLDER = {"zipped": False}


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_model(keras, tmp_path, kind, capsys):
    trunk = keras_net(keras, "functional", epsilon=1e-5)
    trunk.name = "trunk"
    net = keras.Sequential([keras.Input((5, 5, 3)), trunk])
    net.compile("adam", "mse", metrics=["mae"])
    net.train_on_batch(IMAGES, np.zeros((2, 3)))
    path = save(net, tmp_path, kind)
    model, _ = jbn.transfer(path, Holder(trunk=Net(use_running_average=True)))
    assert_close(model.trunk(IMAGES), net(IMAGES))
    assert main(["inspect", str(path), "--json"]) == 0
    assert [layer["path"] for layer in json.loads(capsys.readouterr().out)["layers"]] == [
        "trunk/bn"
    ]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("holder", ["list", "attributes"])
def test_every_kind_of_layer(keras, tmp_path, kind, holder):
    layers, rngs = keras.layers, nnx.Rngs(0)
    norm = {"epsilon": 1e-3, "use_running_average": True, "rngs": rngs}
    pairs = [
        (layers.Embedding(4, 3), nnx.Embed(4, 3, rngs=rngs)),
        (layers.Conv2DTranspose(3, 2), nnx.ConvTranspose(3, 3, (2, 2), padding="VALID", rngs=rngs)),
        (layers.BatchNormalization(scale=False), nnx.BatchNorm(3, use_scale=False, **norm)),
        (layers.PReLU(shared_axes=[1, 2]), nnx.PReLU(np.zeros(3))),
        (
            layers.DepthwiseConv2D(1, depth_multiplier=2, use_bias=False),
            nnx.Conv(3, 6, (1, 1), feature_group_count=3, use_bias=False, rngs=rngs),
        ),
        (layers.BatchNormalization(center=False), nnx.BatchNorm(6, use_bias=False, **norm)),
        (layers.LayerNormalization(), nnx.LayerNorm(6, epsilon=1e-3, rngs=rngs)),
        (
            layers.BatchNormalization(center=False, scale=False),
            nnx.BatchNorm(6, use_bias=False, use_scale=False, **norm),
        ),
        (layers.BatchNormalization(trainable=False), nnx.BatchNorm(6, **norm)),
        (layers.Dense(6, use_bias=False), nnx.Linear(6, 6, use_bias=False, rngs=rngs)),
    ]

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            for number, (layer, _) in enumerate(pairs):
                setattr(self, f"a{number}", layer)

        def call(self, x):
            for layer, _ in pairs:
                x = layer(x)
            return x

    net = keras.Sequential([a for a, _ in pairs]) if holder == "list" else Subclassed()
    ids = np.arange(18).reshape(2, 3, 3) % 4
    net(ids)
    target = nnx.Sequential(*(b for _, b in pairs))
    path = save(randomized(net), tmp_path, kind)
    for rename in ({a.name: str(i) for i, (a, _) in enumerate(pairs)}, jbn.match(net, target, ids)):
        assert_close(jbn.transfer(path, target, rename=rename)[0](ids), net(ids))


def test_what_the_file_leaves_open_is_not_guessed(keras, tmp_path):
    path = save(keras_net(keras, scale=False, epsilon=1e-5), tmp_path, ".weights.h5")
    assert "bn/gamma_or_beta" in refusal(path, Net()).report.unexpected
    path = save(keras_net(keras, scale=False, epsilon=1e-5), tmp_path, ".keras")
    assert refusal(path, Net(use_bias=False)).report.unexpected == ["bn/beta"]


@pytest.mark.parametrize("kind", [".keras", ".h5"])
def test_the_epsilon_in_the_file_is_checked(keras, tmp_path, kind):
    assert "epsilon 0.001" in str(refusal(save(keras_net(keras), tmp_path, kind), Net()))


def test_bfloat16(keras, tmp_path):
    net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, dtype="bfloat16", name="fc")])
    model, _ = jbn.transfer(save(net, tmp_path, ".keras"), Net(), where="fc")
    np.testing.assert_array_equal(model.fc.kernel[...], np.float32(net.weights[0].value))


def test_a_square_transposed_kernel_in_an_npz(keras, tmp_path):
    up, bn = (
        keras.layers.Conv2DTranspose(3, 2, name="up"),
        keras.layers.BatchNormalization(name="bn"),
    )
    net = randomized(keras.Sequential([keras.Input((5, 5, 3)), up, bn]))
    arrays = {f"{layer.name}/{w.name}": w.numpy() for layer in (up, bn) for w in layer.weights}
    np.savez(tmp_path / "a.npz", **arrays)
    layer = nnx.ConvTranspose(3, 3, (2, 2), padding="VALID", rngs=nnx.Rngs(0))
    model, _ = jbn.transfer(tmp_path / "a.npz", Holder(up=layer, bn=Net(epsilon=1e-3).bn))
    assert_close(model.bn(model.up(IMAGES), use_running_average=True), net(IMAGES))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_truncated_and_damaged_files(keras, tmp_path, kind):
    net = keras_net(keras, epsilon=1e-5)
    path = save(net, tmp_path, kind)
    whole = path.read_bytes()
    for length in (3, 40, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "truncated" in one_line(path)
    if kind == ".keras":
        path.write_bytes(whole.replace(net.weights[-1].numpy().tobytes(), bytes(12)))
        assert "CRC" in one_line(path)


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "large"])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_file_cannot_lead_out_or_declare_too_much(tmp_path, way, zipped):
    import h5py

    other, path = str(tmp_path / "other.h5"), tmp_path / "a.weights.h5"
    with h5py.File(other, "w") as file:
        file["bias"] = np.ones(3, np.float32)
    with h5py.File(path, "w") as file:
        group = file.create_group("layers/dense/vars")
        if way == "link":
            group["0"] = h5py.ExternalLink(other, "bias")
        elif way == "storage":
            group.create_dataset("0", (3,), "f4", external=[(other, 0, 12)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((3,), "f4")
            layout[:] = h5py.VirtualSource(other, "bias", (3,))
            group.create_virtual_dataset("0", layout)
        else:
            for number in range(2):
                group.create_dataset(str(number), (2**26 - 1,), "f4")
    if zipped:
        with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
            archive.writestr("config.json", "{}")
            archive.write(path, "model.weights.h5")
        path = tmp_path / "a.keras"
    assert ("over the limit" if way == "large" else "outside the checkpoint") in one_line(path)


def test_keras_is_never_imported_so_no_lambda_runs(keras, tmp_path):
    net = keras_net(keras)
    net.add(keras.layers.Lambda(lambda x: x + 1))
    program = (
        "import sys; from jbn._cli.main import main;"
        f"assert main(['inspect', {str(save(net, tmp_path, '.keras'))!r}]) == 0;"
        "assert 'keras' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize("multiplier", [1, 2])
@pytest.mark.parametrize("name", ["depthwise", "other"])
def test_a_depthwise_kernel_of_keras_2(tmp_path, multiplier, name):
    h5py = pytest.importorskip("h5py")
    kernel = np.random.default_rng(0).normal(size=(3, 3, 3, multiplier)).astype(np.float32)
    with h5py.File(file := tmp_path / "old.h5", "w") as stored:
        stored[f"{name}/{name}/depthwise_kernel:0"] = kernel
    options = dict(feature_group_count=3, use_bias=False, rngs=nnx.Rngs(0))
    target = Holder(depthwise=nnx.Conv(3, 3 * multiplier, (3, 3), **options))
    rename = None if name == "depthwise" else refusal(file, target).rename
    model, _ = jbn.transfer(file, target, rename=rename)
    # Keras puts the outputs of one input channel side by side.
    for channel, copy in np.ndindex(3, multiplier):
        got = model.depthwise.kernel[...][:, :, 0, channel * multiplier + copy]
        np.testing.assert_array_equal(got, kernel[:, :, channel, copy])
