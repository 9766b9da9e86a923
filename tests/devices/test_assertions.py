"""`assert_placement` in traced code, and `assert_replicated`. No wrong target passes."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.interpreters import partial_eval
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from tests.fusion.common import assert_alike, norm, normal, vectors

CPU = jax.devices("cpu")
AUTO = Mesh(CPU[:4], ("a",))
EXPLICIT, ELSEWHERE = (Mesh(d, ("a",), axis_types=(AxisType.Explicit,)) for d in (CPU[:4], CPU[4:]))
SPLIT, WHOLE = NamedSharding(AUTO, P("a")), NamedSharding(AUTO, P())
X = np.ones((4, 8), np.float32)
# The compiler calls the check of an Auto layout, and JAX wraps what that raises.
MISS = (jbn.PlacementError, jax.errors.JaxRuntimeError)

# Where the array is, a right target and a wrong one.
TARGETS = {
    "platform": (SPLIT, "cpu", "gpu"),
    "device": (CPU[1], CPU[1], CPU[0]),
    "one of several devices": (WHOLE, WHOLE, CPU[0]),
    "auto": (SPLIT, SPLIT, WHOLE),
    "explicit": (*[NamedSharding(EXPLICIT, P("a"))] * 2, NamedSharding(EXPLICIT, P())),
    "explicit elsewhere": (
        *[NamedSharding(EXPLICIT, P("a"))] * 2,
        NamedSharding(ELSEWHERE, P("a")),
    ),
    "memory": (SPLIT, SPLIT, SPLIT.with_memory_kind("pinned_host")),
}


def _unused(f):
    return lambda x: (jax.jit(f)(x), x)[1]


def _grad(f):
    return jax.grad(lambda x: f(x).sum())


def _scan(f):
    return lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0]


def _shard_map(f, x):
    sharding = x.sharding if isinstance(x.sharding, NamedSharding) else None
    mesh = sharding.mesh if sharding else Mesh([*x.devices()], ("a",))
    spec = sharding.spec if sharding else P()
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec))(x)


def _unused_after_a_call(f, x):
    """JAX caches what dead-code elimination made of a function, so both calls are checked."""
    helper = jax.jit(lambda x: (f(x), None)[1])
    with contextlib.suppress(*MISS):
        helper(x)
    return jax.vjp(jax.jit(lambda x: (helper(x), x * x)[1]), x)


TRANSFORMS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "grad": lambda f, x: jax.jit(_grad(f))(x),
    "grad outside jit": lambda f, x: jax.vjp(f, x)[1](x),
    "vmap": lambda f, x: jax.jit(jax.vmap(f, 1, 1))(x),
    "vmap of jit": lambda f, x: jax.vmap(jax.jit(f), 1, 1)(x),
    "vmap outside jit": lambda f, x: jax.vmap(f, 1, 1)(x),
    "scan": lambda f, x: jax.jit(_scan(f))(x),
    "cond": lambda f, x: jax.jit(lambda x: jax.lax.cond(x.sum() > 0, jnp.negative, f, x))(x),
    "remat": lambda f, x: jax.jit(_grad(jax.checkpoint(f)))(x),
    "unused": lambda f, x: jax.jit(_unused(f))(x),
    "unused under grad": lambda f, x: jax.jit(_grad(jax.jit(_unused(f))))(x),
    "unused under eager grad": lambda f, x: jax.vjp(jax.jit(_unused(f)), x),
    "unused under eager grad of scan": lambda f, x: jax.vjp(_scan(_unused(f)), x),
    "unused under remat": lambda f, x: jax.vjp(jax.jit(jax.checkpoint(_unused(f))), x),
    "unused after a call of its own": _unused_after_a_call,
    "shard_map": _shard_map,
    "pmap": lambda f, x: jax.pmap(f)(X),
    "export": lambda f, x: jax.export.export(jax.jit(f))(x),
}


def _asserting(target):
    def double(x):
        y = x * x
        jbn.assert_placement({"first": x, "second": y}, target)
        return y

    return double


@pytest.fixture(scope="module")
def cold_cache(tmp_path_factory):
    from jax.experimental.compilation_cache import compilation_cache

    usual = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("cache")))
    compilation_cache.reset_cache()
    yield
    compilation_cache.set_cache_dir(usual)
    compilation_cache.reset_cache()


@pytest.mark.usefixtures("cold_cache")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", TARGETS)
def test_the_right_target_passes_and_the_wrong_one_never(kind, transform):
    place, right, wrong = TARGETS[kind]
    x = jax.device_put(X, place)

    def run(target):
        return TRANSFORMS[transform](_asserting(target), x)

    is_typed = kind.startswith("explicit") and transform == "export"
    is_hidden = transform in ("shard_map", "pmap", "export") and kind != "platform" and not is_typed
    for _ in ("cold", "warm"):
        if (kind, transform) != ("explicit elsewhere", "export"):  # An export names no devices.
            with pytest.raises(MISS, match=r"(?s)first.*second|cannot check"):
                run(wrong)
        if is_hidden:
            with pytest.raises(jbn.PlacementError, match=r"cannot check.*Call it outside"):
                run(right)
        else:
            run(right)


@pytest.mark.parametrize("kind", ["platform", "device", "auto", "explicit elsewhere"])
def test_eval_shape_places_nothing(kind):
    place, _, wrong = TARGETS[kind]
    assert jax.eval_shape(_asserting(wrong), jax.device_put(X, place)).shape == X.shape


def test_what_a_type_shows_is_checked_while_tracing():
    place, _, wrong = TARGETS["explicit"]
    with pytest.raises(jbn.PlacementError, match="first"):
        jax.make_jaxpr(_asserting(wrong))(jax.device_put(X, place))
    offloaded = jax.device_put(X, host := SPLIT.with_memory_kind("pinned_host"))
    with pytest.raises(jbn.PlacementError, match="`tree` is in host memory"):
        jax.make_jaxpr(lambda x: jbn.assert_placement(x, SPLIT))(offloaded)
    jax.jit(lambda x: jbn.assert_placement(x, host))(offloaded)


def test_a_traced_values_own_sharding_is_a_target():
    def same(a, b):
        jbn.assert_placement(a, jax.typeof(b).sharding)

    split, whole = (jax.device_put(X, place) for place in TARGETS["explicit"][1:])
    jax.jit(same)(split, split)
    with pytest.raises(jbn.PlacementError):
        jax.jit(same)(split, whole)


def test_the_platform_is_that_of_the_program():
    jax.export.export(jax.jit(_asserting("gpu")), platforms=["cuda"])(X)
    for platforms in (["cuda"], ["cpu", "tpu"]):
        with pytest.raises(jbn.PlacementError, match=r"in a program for [gt]pu"):
            step = jax.jit(_grad(jax.jit(_unused(_asserting("cpu")))))
            jax.export.export(step, platforms=platforms)(X)


def test_a_split_of_the_mapped_axis_is_a_miss():
    for place, _, whole in (TARGETS["auto"], TARGETS["explicit"]):
        with pytest.raises(MISS, match="first"):
            jax.jit(jax.vmap(_asserting(whole)))(jax.device_put(X, place))


def test_one_trace_is_checked_again_for_other_devices_and_at_each_call():
    double = jax.jit(_asserting(CPU[1]))
    double(jnp.ones(2, device=CPU[1]))
    with pytest.raises(jbn.PlacementError, match="cpu:2"):
        double(jnp.ones(2, device=CPU[2]))
    inner = jax.jit(_asserting(SPLIT))
    for places in ((SPLIT, WHOLE), (WHOLE, SPLIT)):
        with pytest.raises(MISS, match="first"):
            jax.jit(lambda a, b: (inner(a), inner(b)))(*(jax.device_put(X, p) for p in places))


@pytest.mark.parametrize("transform", ["plain", "grad", "scan", "unused"])
def test_a_platform_leaves_the_program_and_its_dispatch_as_they_are(transform):
    place, right, _ = TARGETS["platform"]
    wrap = {"plain": jax.jit, "grad": _grad, "scan": _scan, "unused": _unused}[transform]
    x = jax.device_put(X, place)
    checked, plain = (jax.jit(wrap(f)) for f in (_asserting(right), lambda x: x * x))
    costs = [step.lower(x).compile().cost_analysis() for step in (checked, plain)]
    assert costs[0] == costs[1]
    checked(x)
    # JAX's fast dispatch runs no Python.
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        checked(x)
    finally:
        sys.setprofile(None)
    assert "cache_miss" not in calls and len(calls) < 5


def test_beside_another_platform_the_check_outlives_every_pass(monkeypatch):
    def survives():
        traced = jax.make_jaxpr(_unused(_asserting("cpu")))(X).jaxpr
        for _ in range(2):
            traced, _ = partial_eval.dce_jaxpr(traced, [True])
        return "jbn_assert_placement" in str(traced)

    assert not survives()  # Alone, the CPU is sure to run the program.
    platforms = {name: SimpleNamespace(platform=name) for name in ("cpu", "gpu")}
    monkeypatch.setattr("jbn._core.placement.backends", lambda: platforms)
    assert survives()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_an_empty_array_passes_on_the_right_devices(kind, shape):
    place = TARGETS[kind][0]
    elsewhere = NamedSharding(Mesh(CPU[4:], ("a",), place.mesh.axis_types), P("a"))
    arrays = jax.device_put((np.ones(shape, np.float32), X), place)
    jax.jit(lambda a, b: jbn.assert_placement((a, b), place) or (a, b))(*arrays)
    with pytest.raises(MISS, match=r"tree\[0\]"):
        jax.jit(lambda a, b: jbn.assert_placement((a, b), elsewhere) or (a, b))(*arrays)


SECOND_PROCESS = """
import jax, jbn, numpy as np
mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,))
x = jax.device_put(np.ones(8, "f"), split := jax.NamedSharding(mesh, jax.P("a")))
jax.lax.iota("int32", 1)  # The check runs this program too.
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for number, target in enumerate(["cpu", split]):
    jax.jit(lambda x: jbn.assert_placement(x, target) or x + number)(x)
print(sum(event.endswith("cache_hits") for event in events))
"""


@pytest.mark.exhaustive
def test_a_second_process_finds_the_step_in_the_persistent_cache(tmp_path):
    settings = {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", SECOND_PROCESS]
    hits = [int(subprocess.check_output(command, env=os.environ | settings)) for _ in range(2)]
    assert hits == [0, 2]


def test_a_program_with_an_auto_target_is_unlike_any_in_a_cache():
    text = jax.jit(_asserting(SPLIT)).lower(jax.device_put(X, SPLIT)).as_text()
    assert "jbn.placement" in text


@pytest.mark.parametrize("kind", ["platform", "auto"])
def test_an_assertion_in_front_of_a_norm_does_not_stop_folding(kind):
    place, right, wrong = TARGETS[kind]

    def block(target, v, w, x):
        jbn.assert_placement(h := x @ w, target)
        return norm(v, h)[0]

    args = vectors(8), normal(0, 8, 8), jax.device_put(normal(1, 4, 8), place)
    fused = jbn.fuse(functools.partial(block, right))
    assert fused.explain(*args)[0].product == "folded"
    assert_alike(jax.jit(fused)(*args), block(right, *args))
    assert jax.jit(fused).lower(*args).compile().as_text().count(" dot(") == 1
    for wrap in (jax.jit, lambda f: f):
        with pytest.raises(MISS, match="tree"):
            wrap(jbn.fuse(functools.partial(block, wrong)))(*args)


def _state(axis_name, mesh=AUTO, spec=P()):  # noqa: B008
    def step(x):
        state = jbn.init_state(x.shape[1])
        return jbn.batch_norm(x, None, None, state, training=True, axis_name=axis_name)[1]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=P("a", *spec), out_specs=spec, check_vma=False)
    return jax.jit(mapped)(normal(0, 16, 4))


@pytest.mark.parametrize("channels", [P(), P("b")], ids=str)
def test_statistics_that_drift_apart_are_named(channels):
    mesh = Mesh(np.reshape(CPU, (4, 2)), ("a", "b"))
    others = [np.ones(2), None, jax.device_put((jax.random.key(0), X * np.nan), WHOLE)]
    jbn.assert_replicated([_state("a", mesh, channels), others])
    with pytest.raises(jbn.PlacementError, match=r"(?s)'n'\].mean`.*'n'\].var`.*axis_name") as e:
        jbn.assert_replicated({"n": _state(None, mesh, channels), "others": others})
    assert "count" not in str(e.value) and "others" not in str(e.value)


@dataclasses.dataclass
class Holder:
    state: jbn.State


class Opaque(nnx.Module, pytree=False):
    def __init__(self, state):
        self.mean = nnx.BatchStat(state.mean)

    def __call__(self): ...


@pytest.mark.parametrize(
    ("hide", "advised"), [(Holder, vars), (Opaque, nnx.state), (lambda s: {"a": [Holder(s)]}, None)]
)
def test_an_object_that_may_hide_arrays_is_refused(hide, advised):
    hidden = hide(_state(None))
    with pytest.raises(TypeError, match=r"cannot see the arrays in `tree.*no pytree"):
        jbn.assert_replicated(hidden)
    if advised:
        with pytest.raises(jbn.PlacementError, match="mean"):
            jbn.assert_replicated(advised(hidden))


def test_settings_and_functions_beside_the_arrays_pass():
    jbn.assert_replicated([1, 0.5, "name", jnp.float32, np.dtype("f"), jax.nn.relu, jnp.tanh, abs])


def test_replication_cannot_be_checked_in_traced_code():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(jbn.assert_replicated)(X)


@pytest.mark.parametrize(("axis_name", "kinds"), [("a", []), (None, ["diverged"])])
def test_diagnose_sees_the_drift(axis_name, kinds):
    state = _state(axis_name)
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    nnx.update(model, {"mean": state.mean, "var": state.var})
    variables = {"batch_stats": {"mean": state.mean, "var": state.var}}
    for found in (jbn.nnx.diagnose(model), jbn.linen.diagnose(nn.BatchNorm(), variables)):
        assert [problem.kind for problem in found.problems] == kinds
        assert all("sync_state" in problem.advice for problem in found.problems)
