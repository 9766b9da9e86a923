import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._bench import targets
from tests.support import same_bits

X = np.ones((256, 256), np.float32)


def test_the_figures_of_programs_whose_traffic_is_known():
    report = jbn.profile(
        {"one": (jnp.negative, X), "two": (lambda a, b, how: how(a, b), X, X, jnp.add)}
    )
    assert [(f.bytes / X.nbytes, f.kernels, f.memory) for f in report.values()] == [
        (2, 1, 0),
        (3, 1, 0),
    ]
    assert all(f.seconds > 0 and f.compile_seconds > 0 for f in report.values())
    assert "0.8 (1.50)" in str(report).splitlines()[-1] and "(1.50)" in report._repr_html_()


def test_a_figure_that_cannot_be_had_is_none():
    def loop(x):
        return jax.lax.while_loop(lambda x: x.sum() < 1e6, lambda x: 2 * x, x)

    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    report = jbn.profile({"loop": (loop, X), "shape": (jnp.negative, shape)})
    assert (report["loop"].bytes, report["loop"].kernels, report["shape"].seconds) == (None,) * 3
    assert report["loop"].seconds > 0 and report["shape"].bytes == 2 * X.nbytes
    assert "-" in str(report)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["plain", "jitted"])
def test_a_training_step_is_measured_whole_and_changes_nothing(wrap):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(256, 256, rngs=rngs), jbn.nnx.BatchNorm(256, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)
    before = jax.tree.map(np.array, nnx.state((model, optimizer)))

    def loss(model, x):
        return (model(x) ** 3).sum()

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(jbn.nnx.fuse(loss))(model, x))

    report = jbn.profile(
        {
            "model": (model, X),
            "method": (model.__call__, X),
            "idle": (lambda model, optimizer, x: -x, model, optimizer, X),
            "step": (wrap(step), model, optimizer, X),
        }
    )
    assert report["idle"].bytes == 2 * X.nbytes
    # The step returns nothing, and Adam reads and writes three arrays of the kernel's size.
    assert report["step"].bytes > report["model"].bytes + 6 * X.nbytes
    assert report["model"].bytes == report["method"].bytes
    assert same_bits(nnx.state((model, optimizer)), before)


def test_a_ref_keeps_its_value():
    def clear(ref):
        ref[...] = 0 * ref[...]

    ref = jax.new_ref(jnp.asarray(X))
    assert jbn.profile({"clear": (clear, ref)})["clear"].bytes >= X.nbytes
    assert (ref[...] == 1).all()


@pytest.mark.parametrize(
    ("candidates", "target", "message"),
    [
        ([(abs, X)], None, "`candidates` is"),
        ({}, None, "empty"),
        ({"f": abs}, None, "'f' .* a tuple of a function and its arguments"),
        ({"f": (X, abs)}, None, "'f' .* a tuple of a function and its arguments"),
        ({"f": (abs, X)}, "v100", "'t4'"),
    ],
)
def test_refusals(candidates, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jbn.profile(candidates, target=target)


@pytest.mark.parametrize("cuda", [12, 13])
def test_too_old_a_jax_is_told_the_version_and_its_own_plugin(cuda, monkeypatch):
    def distributions(name):
        return [name] if name == f"jax-cuda{cuda}-plugin" else []

    monkeypatch.setattr(jax, "__version_info__", (0, 7, 2))
    monkeypatch.setattr("importlib.metadata.distributions", distributions)
    monkeypatch.setattr(targets, "devices", targets.devices.__wrapped__)  # without its cache
    with pytest.raises(ImportError, match=f"jax==0.9.2 jax-cuda{cuda}-plugin==0.9.2"):
        jbn.profile({"f": (abs, X)}, target="t4")


@pytest.mark.traffic
def test_an_absent_card_gives_counts_for_each_device_and_no_time():
    split = jax.device_put(X, NamedSharding(Mesh(jax.devices()[:4], ("d",)), P("d")))
    calls = {"whole": (jnp.add, X, 1), "split": (jnp.add, split, np.ones((), np.float32))}
    report = jbn.profile(calls, target="t4")
    assert [(f.seconds, f.bytes) for f in report.values()] == [
        (None, 2 * X.nbytes),
        (None, X.nbytes // 2 + 4),
    ]
    assert "T4: counts, not timings" in str(report)
