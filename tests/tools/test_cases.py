"""Ordinary uses in which a tool could store, train or report the wrong thing without a word."""

import copy
import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.ode import odeint
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jbn
from tests import support
from tests.layers.common import APIS, Layer, normal
from tests.nnx.common import Wired, close, conv, linear, norm, put, roughen, snapshot, with_refs
from tests.tools.zoo import Animal

pytestmark = pytest.mark.slow
X = normal(8, 4)


def recalibrated(api, batches, norms=1, **options):
    """The statistics of each norm in a chain."""
    if api == "nnx":
        model = nnx.Sequential(*(norm(4, nnx.BatchNorm) for _ in range(norms)))
        jbn.nnx.recalibrate(model, batches, **options)
        return [(layer.mean[...], layer.var[...]) for layer in model.layers]
    model = nn.Sequential([nn.BatchNorm(True) for _ in range(norms)])
    new = jbn.linen.recalibrate(model, model.init(jax.random.key(0), X), batches, **options)
    return [(stats["mean"], stats["var"]) for stats in new["batch_stats"].values()]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("call", [None, lambda model, batch: model(batch)])
def test_a_loader_that_refills_one_buffer(api, call):
    def loader():
        spare = np.empty(2**18 + 16, np.float32)
        start = -spare.ctypes.data % 64 // 4  # JAX reads an aligned buffer without copying it.
        buffer = spare[start : start + 2**18].reshape(-1, 4)
        for mean in range(8):
            buffer[:] = mean
            yield buffer

    close(recalibrated(api, loader(), call=call)[0], (np.full(4, 3.5), np.full(4, 5.25)))


@pytest.mark.parametrize("api", APIS)
def test_batches_of_one_row(api):
    with pytest.raises(ValueError, match="only one value per channel"):
        recalibrated(api, list(X[:, None]), norms=2)
    masked = lambda model, x: model.layers[1](model.layers[0](x, mask=x == x[0]), mask=x == x[0])  # noqa: E731
    with pytest.raises(ValueError, match="only one value per channel"):
        recalibrated(api, [X, X + 1], norms=2, call=masked)
    close(recalibrated(api, list(X[:, None]))[0], (X.mean(0), X.var(0)))


@pytest.mark.parametrize("api", APIS)
def test_a_last_batch_of_one_row_hands_on_no_constant(api):
    data = np.concatenate([X, X[:1] + 5])
    first, second = recalibrated(api, [data[:8], data[8:]], norms=2)
    close(first, (data.mean(0), data.var(0)))
    close(second[0], ((data[8] - data.mean(0)) / data.std(0)) / 9, 1e-4)


def test_dicts_with_strings_and_wide_integers():
    class Net(nnx.Module):
        def __init__(self):
            self.bn = norm(4, nnx.BatchNorm)

        def __call__(self, batch):
            return self.bn(batch["x"])

    model, x = Net(), np.int64(X * 1e11) + 10**12
    jbn.nnx.recalibrate(model, ({"x": half, "name": "a.png"} for half in np.split(x, 2)))
    close(model.bn.mean[...], x.mean(0))


@pytest.mark.parametrize("api", APIS)
def test_under_a_transform_it_says_why_not(api):
    for transform in (jax.jit, jax.vmap):
        with pytest.raises(TypeError, match="cannot run under `jit` or `vmap`"):
            transform(lambda x: recalibrated(api, [x]))(np.stack([X, X]))


def test_an_ensemble_is_mapped_in_the_call():
    models = nnx.vmap(lambda _: nnx.Sequential(linear(4, 4), norm(4, nnx.BatchNorm)))(jnp.arange(2))
    models.layers[0].kernel[...] *= jnp.array([1.0, 2.0])[:, None, None]
    jbn.nnx.recalibrate(models, [X], call=nnx.vmap(lambda m, x: m(x), in_axes=(0, None)))
    close(models.layers[1].var[...], (X @ models.layers[0].kernel[...]).var(1))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("frozen", [False, True])
def test_channels_split_on_an_explicit_mesh_with_replicated_statistics(api, frozen):
    layer = Layer(api, 4, frozen=frozen)
    with jax.set_mesh(jax.make_mesh((4, 2), ("d", "m"), axis_types=(AxisType.Explicit,) * 2)):
        variables, x = jax.device_put(layer.variables, P()), jax.device_put(X, P("d", "m"))
        assert layer.diagnosed(variables, x).rows[0].drift > 0
        if not frozen:
            close(layer.recalibrated(variables, [(x, {})])["var"], X.var(0))
            close(layer.accumulated(variables, [(x, {})]), layer(variables, x)[1])


def test_an_interrupt_a_donation_or_the_wrong_model_loses_nothing():
    model = Animal("nnx", "nested").model
    before = snapshot(model)

    def interrupted():
        yield X
        raise KeyboardInterrupt

    donating = nnx.jit(lambda model, x: model(x, False), donate_argnums=0)
    with pytest.raises(KeyboardInterrupt):
        jbn.nnx.recalibrate(model, interrupted(), call=donating)
    with pytest.raises(ValueError, match="in the model itself"):
        jbn.nnx.recalibrate(model, [X], call=lambda copy, x: copy(model(x, True), False))
    assert snapshot(model) == before


def test_an_interrupt_while_changing_is_undone(monkeypatch):
    model, calls = Animal("nnx", "nested").model, iter(range(9))
    before, setattr_ = snapshot(model), jbn.nnx.BatchNorm.__setattr__

    def failing(self, name, value):
        if name in ("frozen_names", "debias") and next(calls) % 2:
            raise KeyboardInterrupt
        setattr_(self, name, value)

    monkeypatch.setattr(jbn.nnx.BatchNorm, "__setattr__", failing)
    for tool in (lambda: jbn.nnx.freeze(model, "*"), lambda: jbn.nnx.convert(model, debias=True)):
        with pytest.raises(KeyboardInterrupt):
            tool()
        assert snapshot(model) == before


class Caller:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    "store",
    [
        lambda bn: bn.__call__,
        lambda bn: functools.partial(nnx.BatchNorm.__call__.__get__(bn), mask=None),
        lambda bn: lambda x, bn=bn: bn(x),
        Caller,
        lambda bn: (lambda held: lambda x: held.layer(x))(types.SimpleNamespace(layer=bn)),
        lambda bn: jax.jit(lambda x: bn(x)),
    ],
    ids=["method", "partial", "default", "object", "helper", "jit"],
)
def test_a_layer_that_is_reached_through_a_stored_function(store, request):
    bn = norm(4, nnx.BatchNorm)
    model = nnx.Sequential(store(bn))
    model.bn = bn
    before = snapshot(model)
    if request.node.callspec.id in ("method", "partial"):
        assert jbn.nnx.diagnose(model, X).rows[0].drift > 0
        jbn.transfer(model, model)[0](X)
    else:
        for tool in (lambda: jbn.nnx.diagnose(model, X), lambda: jbn.transfer(model, model)):
            with pytest.raises(TypeError, match=r"'layers(/0)?' is a function that closes over"):
                tool()
    assert snapshot(model) == before


def test_convert_takes_array_options():
    model = nnx.Sequential(norm(4, nnx.BatchNorm), norm(4, nnx.BatchNorm))
    jbn.nnx.convert(model, activation="relu", momentum=jnp.float32(0.5), renorm=jnp.array([3, 5]))
    assert [(layer.activation, layer.momentum) for layer in model.layers] == [("relu", 0.5)] * 2


@pytest.mark.parametrize("api", APIS)
def test_a_corrupt_kernel_is_no_clean_bill(api):
    animal = Animal(api, "nested")
    animal.assign(lambda path, a: a * np.nan if path.endswith("b1/fc/kernel") else a)
    given = (animal.variables,) if api == "linen" else ()
    problems = animal.tools.diagnose(animal.model, *given).problems
    assert [(p.path, p.kind) for p in problems] == [("b1/fc/kernel", "non_finite")]


class Tracker(nn.Module):
    collection: str
    names: tuple
    nested: bool = False

    @nn.compact
    def __call__(self, x):
        if self.nested:
            stats = self.variable(self.collection, "stats", dict.fromkeys, self.names, jnp.ones(4))
            stats.value = {name: value + x.mean(0) for name, value in stats.value.items()}
        for name in () if self.nested else self.names:
            self.variable(self.collection, name, jnp.ones, 4).value += x.mean(0)
        return x


@pytest.mark.parametrize(
    "tracker",
    [
        Tracker("batch_stats", ("mean", "var"), nested=True),
        Tracker("batch_stats", ("mu", "sigma2")),
        Tracker("state", ("running_mean", "running_var")),
    ],
)
def test_linen_statistics_of_any_name_or_scoping(tracker):
    model = nn.Sequential([tracker, nn.BatchNorm(False)])
    variables = model.init(jax.random.key(0), X)
    with pytest.raises(TypeError, match=r"'layers_0/.* code of its own"):
        jbn.linen.freeze(model, "*").apply(variables, X, mutable=True)
    with pytest.warns(UserWarning, match="left old statistics in 'layers_0"):
        jbn.linen.recalibrate(model, variables, [X], mutable=["state"])
    own = variables[tracker.collection]
    own["layers_0"] = jax.tree.map(lambda a: a * np.nan, own["layers_0"])
    problems = jbn.linen.diagnose(model, variables, X, mutable=["state"]).problems
    assert {p.kind for p in problems if p.path.startswith("layers_0")} == {"non_finite"}


def test_statistics_written_without_being_declared_are_held():
    class Sly(nn.Module):
        def __call__(self, x):
            self.put_variable("batch_stats", "inner", {"total": x.sum(0)})
            return x

    variables = {"batch_stats": {"inner": {"total": jnp.zeros(4)}}}
    new = jbn.linen.freeze(Sly(), "*").apply(variables, X, mutable=True)[1]
    assert support.same_bits(new, variables)


def test_follow_between_frozen_and_not():
    teacher, student = (nnx.Sequential(linear(4, 4, seed), norm(4, debias=True)) for seed in (0, 1))
    jbn.nnx.freeze(teacher, "*")
    student(X)
    old = teacher.layers[0].kernel[...]
    nnx.jit(jbn.nnx.follow)(teacher, student, 0.1)
    close(teacher.layers[0].kernel[...], 0.9 * old + 0.1 * student.layers[0].kernel[...])
    assert (
        len(jbn.nnx.frozen_paths(teacher)) == 7 and teacher.layers[1].count[...].tolist() == [1] * 4
    )
    jbn.nnx.follow(teacher, student, 1)
    assert snapshot(teacher)[1] == snapshot(student)[1]
    with pytest.raises(ValueError, match="only one of them has 'layers/1/bias'"):
        jbn.nnx.follow(teacher, nnx.Sequential(linear(4, 4)), 0.1)
    with pytest.raises(ValueError, match="'layers/0/bias' has shape"):
        jbn.nnx.follow(teacher, nnx.Sequential(linear(4, 3), norm(4)), 0.1)


def test_follow_with_half_precision_and_odd_values():
    target, source = (linear(64, 64, seed, param_dtype=jnp.bfloat16) for seed in (0, 1))
    for value, model in enumerate((target, source)):
        model.odd = nnx.Param({"number": float(value)})
        put(model.kernel, jnp.full_like(model.kernel[...], 1 + value))
    step = nnx.jit(jbn.nnx.follow)
    for _ in range(100):
        step(target, source, 1e-3)
    close(
        (np.float32(target.kernel[...]).mean() - 1, jax.tree.leaves(target.odd)),
        [1 - 0.999**100] * 2,
        3e-3,
    )


def test_what_only_looks_like_a_fault():
    class Buffer(nnx.Variable):
        pass

    model = nnx.Sequential(norm(4, nnx.BatchNorm))
    model.pixel_mean, model.rngs = Buffer(jnp.ones(4)), nnx.Rngs(0)
    model.unused = jax.jit(lambda x: model.layers[0](x))
    jbn.nnx.recalibrate(model, (X + 0 * jax.random.normal(model.rngs(), ()) for _ in range(2)))
    jbn.nnx.freeze(model, "*")
    close(model.layers[0].mean[...], X.mean(0))


def test_linen_variables_that_have_no_count_yet():
    stock = Layer("linen", 4, stock=True)
    model, variables = jbn.linen.convert(stock.module, debias=True), stock.holding(stock.fresh)
    with pytest.raises(ValueError, match="no `count`"):
        model.apply(jbn.linen.accumulate(variables), X, mutable="batch_stats")
    assert (
        jbn.linen.recalibrate(model, variables, [X, X])["batch_stats"]["count"].tolist() == [2] * 4
    )


def test_a_transposed_convolution_folds_along_its_outputs():
    state = jbn.State(jnp.zeros(2), jnp.array([1.0, 4.0]), jnp.zeros(2, int))
    up = nnx.ConvTranspose(2, 2, (1, 1), transpose_kernel=True, rngs=nnx.Rngs(0))
    model, ones = nnx.Sequential(up, norm(2, epsilon=0)), jnp.ones((1, 1, 1, 2))
    put(up.kernel, jnp.ones((1, 1, 2, 2)))
    put(model.layers[1].var, state.var)
    fast = jbn.nnx.folded(model, ones)
    assert fast(ones).ravel().tolist() == [2, 1] and not nnx.state(fast, nnx.BatchStat)
    put(up.kernel, jbn.fold(up.kernel[...], None, None, None, state, epsilon=0, axis=-2)[0])
    assert up(ones).ravel().tolist() == [2, 1]


def test_folded_names_a_norm_on_another_route():
    class Two(nnx.Module):
        def __init__(self):
            self.conv, self.bn, self.aux = conv(2, 2), norm(2), norm(2)

        def __call__(self, x, aux=False):
            return (self.aux if aux else self.bn)(self.conv(x))

    with pytest.warns(UserWarning, match="never saw 'aux' called"):
        fast = jbn.nnx.folded(Two(), x := jnp.ones((1, 3, 3, 2)))
    with pytest.raises(TypeError):
        fast(x, aux=True)


def test_a_folded_layer_cannot_be_used_without_its_norm():
    def forward(model, x, route="both"):
        h = model.fc(x).astype(x.dtype)
        return {"both": lambda: model.bn(h), "layer": lambda: h, "norm": lambda: model.bn(x)}[
            route
        ]()

    model = roughen(Wired(forward, fc=linear(4, 4), bn=norm(4, use_running_average=True)))
    fast = jbn.nnx.folded(model, X)
    close(nnx.jit(lambda fast: fast(X))(copy.deepcopy(fast)), model(X))
    for use in (
        lambda: np.asarray(fast(X, "layer")),
        lambda: fast(X, "layer") + 1,
        lambda: fast(X, "norm"),
    ):
        with pytest.raises(TypeError, match="'bn' was folded"):
            use()


SHIFT = 0


def test_a_copys_lambda_reads_the_globals_of_now(monkeypatch):
    model = Wired(lambda model, x: model.fc(x) + SHIFT, fc=linear(4, 4))
    twin = jbn.transfer(model, model)[0]
    monkeypatch.setitem(globals(), "SHIFT", 5)
    close(twin(X), model.fc(X) + 5)


@pytest.mark.parametrize("api", APIS)
def test_diagnose_with_a_frozen_norm_inside_odeint(api):
    def solve(bn, x):
        bn(x)
        return odeint(lambda h, t: bn(h), x, jnp.array([0.0, 0.1]))[-1]

    class Flow(nn.Module):
        @nn.compact
        def __call__(self, x):
            bn = nn.BatchNorm(True, name="bn")
            return bn(x) if self.is_initializing() else solve(bn, x)

    if api == "nnx":
        jbn.nnx.freeze(model := Wired(lambda m, x: solve(m.bn, x), bn=norm(4)), "*")
        found = jbn.nnx.diagnose(model, X + 9)
    else:
        model = jbn.linen.freeze(Flow(), "*")
        found = jbn.linen.diagnose(model, model.init(jax.random.key(0), X), X + 9)
    # A frozen norm's drift is shown, and is no problem.
    assert found.rows[0].drift > 5 and [p.kind for p in found.problems] == ["never_updated"]


@pytest.mark.parametrize("api", APIS)
def test_batches_with_labels_need_a_call(api):
    with pytest.raises(TypeError, match=r"Each batch is a tuple.*call="):
        recalibrated(api, [(X, np.arange(8))])


class TestInsideAccumulate:
    def test_freeze_is_refused(self):
        model = nnx.Sequential(norm(4), norm(4))
        jbn.nnx.freeze(model, "layers/0")
        with jbn.nnx.accumulate(model):
            for tool in (jbn.nnx.freeze, jbn.nnx.unfreeze):
                with pytest.raises(ValueError, match="inside `accumulate`"):
                    tool(model, "*")

    def test_a_stored_call_of_flaxs_layer_is_pooled(self):
        model = nnx.Sequential(norm(4, nnx.BatchNorm, momentum=0.0))
        model.call = model.layers[0].__call__
        with jbn.nnx.accumulate(model):
            model.call(X[:4]), model.call(X[4:])
        close(model.layers[0].var[...], X.var(0))
        close(model.call(X), model(X))

    def test_a_step_cached_in_one_block_serves_the_next(self):
        model, step = norm(4, nnx.BatchNorm, momentum=0.5), None
        for _ in range(3):
            with jbn.nnx.accumulate(model):
                step = step or nnx.cached_partial(nnx.jit(lambda m, x: m(x)), model)
                step(X)
        close(model.mean[...], X.mean(0) * 7 / 8)

    @pytest.mark.parametrize("calls_before", [0, 1])
    @pytest.mark.parametrize("outer", [lambda f: f, nnx.jit], ids=["eager", "jit"])
    def test_a_model_that_is_assigned_anew_raises(self, outer, calls_before):
        def run(model):
            with jbn.nnx.accumulate(model):
                for _ in range(calls_before):
                    model(X)
                model = jax.jit(lambda model: (model(X), model)[1])(model)

        before = snapshot(model := norm(4))
        with pytest.raises(RuntimeError, match="pooled in a copy"):
            outer(run)(model)
        assert snapshot(model) == before

    def test_a_result_that_is_written_back_counts(self):
        model = norm(4, momentum=0.0)
        with jbn.nnx.accumulate(model):
            for half in np.split(X, 2):
                result = jax.jit(lambda model, x: (model(x), model)[1])(model, half)
                nnx.update(model, nnx.state(result))
        close(model.var[...], X.var(0))

    @pytest.mark.parametrize("jit", [lambda f: f, jax.jit, nnx.jit], ids=["eager", "jax", "nnx"])
    def test_ref_variables(self, jit):
        model = with_refs(norm(4, momentum=0.0))
        step = jit(lambda model, x: model(x))
        with jbn.nnx.accumulate(model):
            step(model, X[:4]), step(model, X[4:])
        close(model.var[...], X.var(0))

    def test_a_clone_goes_on_updating(self):
        model, step = norm(4, nnx.BatchNorm), nnx.jit(lambda model: model(X))
        with jbn.nnx.accumulate(model):
            clone = nnx.clone(model)
            step(model)
        step(clone)
        close(clone.mean[...], model.mean[...])
        assert clone.mean[...].all()

    @pytest.mark.parametrize("also_directly", [False, True])
    def test_an_earlier_cached_step_raises(self, also_directly):
        model = norm(4)
        step, before = nnx.cached_partial(nnx.jit(lambda m, x: m(x)), model), snapshot(model)
        with pytest.raises(RuntimeError, match="cached_partial"), jbn.nnx.accumulate(model):
            step(X)
            if also_directly:
                model(X)
        assert snapshot(model) == before


@pytest.mark.exhaustive
def test_lbfgs_with_its_line_search():
    model = jbn.linen.freeze(nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(1)]), "layers_0")
    start = params = model.init(jax.random.key(0), X)["params"]

    def loss(params):
        return ((model.apply({"params": params}, X) - 1) ** 2).mean() + 1e-3 * optax.tree.norm(
            params
        )

    backtracking = optax.scale_by_backtracking_linesearch(9)
    for inner in (optax.lbfgs(), optax.lbfgs(linesearch=backtracking)):
        tx, params = jbn.linen.skip_frozen(inner, model), start
        state = tx.init(params)

        @jax.jit
        def step(params, state, tx=tx):
            if optax.tree.get(state, "grad") is None:
                value, grad = jax.value_and_grad(loss)(params)
            else:
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
            updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(params, updates), state

        for _ in range(15):
            params, state = step(params, state)
        assert loss(params) < loss(start) / 20
        assert support.same_bits(params["layers_0"], start["layers_0"])
