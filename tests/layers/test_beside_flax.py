"""One set of uses on Flax's layer and on jbn's, and each difference that the manual lists."""

import contextlib
import re
from pathlib import Path

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import checkify

import jbn
from tests import support
from tests.layers.common import APIS, Layer, normal
from tests.nnx.common import Net, close, needs_flax_12, roughen

pytestmark = pytest.mark.slow
X = normal(8, 5, 3)
MANUAL = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()


def uneven(tree):
    """Weighs each value by its place. Unweighted, a norm's squares have next to no gradient."""
    return jax.tree.map(
        lambda leaf: leaf * np.cos(np.arange(leaf.size, dtype="f")).reshape(leaf.shape), tree
    )


def squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(uneven(tree)))


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)


def under(*contexts):
    def use(layer, variables, x):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            y, pullback = jax.vjp(layer, variables, x)
            return y, pullback(uneven(y))

    return use


def scanned(layer, variables, x):
    def step(variables, x):
        y, new = layer(variables, x)
        return variables | new, y

    return jax.lax.scan(step, variables, jnp.stack([x, x + 1, 2 * x]))


def with_setting(name, value):
    def use(layer, variables, x):
        def loss(value):
            twin = layer.module.clone(**{name: value})
            return squares(twin.apply(layer.holding(variables), x, mutable=["batch_stats"]))

        return jax.grad(loss)(value) if layer.api == "linen" else loss_in_nnx(layer, variables, x)

    def loss_in_nnx(layer, variables, x):
        def loss(value):
            held = layer.holding(variables)
            setattr(held, name, nnx.data(value))
            return squares((held(x), layer.statistics(held)))

        return jax.grad(loss)(value)

    return use


USES = {
    "gradients of everything": lambda f, v, x: jax.grad(lambda *a: squares(f(*a)), (0, 1))(v, x),
    "gradient through several steps": lambda f, v, x: jax.grad(
        lambda *a: squares(scanned(f, *a)), (0, 1)
    )(v, x),
    "gradient of epsilon": with_setting("epsilon", 0.1),
    "gradient of momentum": with_setting("momentum", 0.5),
    "jvp": lambda f, v, x: jax.jvp(f, (v, x), (v, x**2)),
    "gradients under fuse": lambda f, v, x: jax.grad(
        lambda *a: squares(
            (jbn.fuse if f.is_ours else lambda g: g)(lambda v, x: f(v, x @ X[0, :3]))(*a)
        ),
        (0, 1),
    )(v, x),
    "debug_nans": under(
        lambda: jax.debug_nans(True), lambda: jax.debug_infs(True), jax.disable_jit
    ),
    "leak checks": under(jax.checking_leaks),
    "checkify": lambda f, v, x: checkify.checkify(f, checkify.float_checks)(v, x)[0].get() is None,
    "booleans": lambda f, v, x: f(v, x > 0),
    "an ensemble": lambda f, v, x: jax.vmap(f, (0, None))(
        jax.tree.map(lambda a: jnp.stack([a, 2 * a]), v), x
    ),
    "per-example gradients": lambda f, v, x: jax.vmap(
        jax.grad(lambda v, x: squares(f(v, x))), (None, 0)
    )(v, x),
    "export": lambda f, v, x: jax.export.export(jax.jit(lambda x: f(v, x)))(x).call(x),
}


def both(api, **options):
    layers = [Layer(api, stock=stock, **options) for stock in (True, False)]
    layers[0].is_ours, layers[1].is_ours = False, True
    return layers


GRID = [(use, api, training) for use in USES for api in APIS for training in (True, False)]
CHOSEN = GRID[:4] + GRID[5::5]


@pytest.mark.parametrize(("use", "api", "training"), support.thinned(CHOSEN, GRID))
def test_what_works_with_flaxs_layer_works_with_jbns(use, api, training):
    stock, ours = both(api, training=training)
    x = jnp.asarray(X)
    want, got = (USES[use](layer, ours.variables, x) for layer in (stock, ours))
    close(got, want, 2e-4)
    chex.assert_trees_all_equal_dtypes(*(jax.tree.map(jnp.asarray, t) for t in (got, want)))


@pytest.mark.parametrize(
    "options", [{"renorm": (3, 5)}, {"prior": 0.5, "debias": True, "num_domains": 2, "domain": 1}]
)
def test_no_option_sets_off_debug_nans(options):
    layer = Layer("nnx", activation="silu", **options)
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(
            jax.grad(lambda x: layer(layer.variables, x, mask=x > 0)[0].sum())(X)
        ).all()


@pytest.mark.parametrize("api", APIS)
def test_wide_integers_and_masks_of_any_dtype(api):
    layer, x = Layer(api), np.int64(X * 1e11) + 1_700_000_000_000
    want = layer(layer.variables, np.float32(x), mask=X > 0)
    close(layer(layer.variables, x, mask=np.float32(X > 0)), want)


def test_freezing_a_stock_model_keeps_its_tangent():
    model, x = roughen(Net()), normal(8, 4)
    model.eval()
    want = jax.jvp(model, (x,), (x,))
    jbn.nnx.freeze(model, "stem/bn")
    close(jax.jvp(model, (x,), (x,)), want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "widen", ["update", "jitted update", "convert", "recalibrate", "accumulate"]
)
def test_a_cast_nnx_layer_widens_its_statistics_and_keeps_its_output(dtype, widen):
    layer = Layer("nnx")
    variables, x = cast((layer.variables, X), dtype)
    model = layer.holding(variables)
    if widen == "accumulate":
        with jbn.nnx.accumulate(model):
            model(x)
    elif widen.endswith("update"):
        (nnx.jit if "jitted" in widen else lambda f: f)(lambda model: model(x))(model)
    else:
        getattr(jbn.nnx, widen)(model, *[[x]] * (widen == "recalibrate"))
    assert model.mean[...].dtype == model.var[...].dtype == "float32"
    assert model(x).dtype == model.scale[...].dtype == dtype


@pytest.mark.parametrize("api", APIS)
def test_averaged_variables_with_a_count(api):
    layer = Layer(api, momentum=None)
    averaged = optax.incremental_update(layer.fresh | layer(layer.fresh, X)[1], layer.fresh, 0.5)
    new = layer(averaged, X)[1]
    assert new["count"].dtype == averaged["count"].dtype and new["count"].tolist() == [1.5] * 3


DIFFERENCES = {}


def difference(case, apis=APIS):
    """Marks the test that shows a row of the manual's tables."""

    def decorate(test):
        DIFFERENCES[case] = test
        return pytest.mark.parametrize("api", apis)(test)

    return decorate


def test_each_listed_difference_has_a_test():
    section = MANUAL.partition("## From PyTorch")[0].partition("### What differs")[2]
    assert set(re.findall(r"^\| (?!Case)(.*?) \|", section, re.M)) == set(DIFFERENCES)


def statistics_after(api, x, **call):
    """Flax's new statistics, jbn's, and the old ones."""
    layers = both(api)
    old = {k: layers[0].variables[k] for k in ("mean", "var")}
    return *(layer(layer.variables, x, **call)[1] for layer in layers), old


@difference("A batch with inf or NaN")
def test_a_bad_batch(api):
    theirs, ours, old = statistics_after(api, np.where(X > 3, np.nan, X))
    assert np.isnan(theirs["var"]).all() and support.same_bits(ours, old)


@difference("One value per channel")
def test_one_value(api):
    with pytest.warns(jbn.DegenerateBatchWarning):
        theirs, ours, old = statistics_after(api, X[0, :1])
    close(theirs["var"], 0.8 * old["var"])
    assert support.same_bits(ours, old)


@difference("An empty or fully masked batch")
def test_nothing_counted(api):
    theirs, ours, old = statistics_after(api, X, mask=np.zeros(X.shape, bool))
    assert np.isnan(theirs["mean"]).all() and support.same_bits(ours, old)


@difference("NaN or inf at masked positions")
def test_nan_in_the_padding(api):
    mask = np.broadcast_to(np.arange(8)[:, None, None] < 6, X.shape)

    def is_finite(layer):
        loss = lambda v, x: (layer(v, x, mask=mask)[0][:6] * X[:6]).sum()  # noqa: E731
        dv, dx = jax.grad(loss, (0, 1))(layer.variables, np.where(mask, X, np.nan))
        return [bool(np.isfinite(g).all()) for g in (dx, dv["scale"], dv["bias"])]

    assert [is_finite(layer) for layer in both(api)] == [[False, False, True], [True] * 3]


@difference("A mean far larger than the deviation")
def test_a_large_mean(api):
    theirs, ours = (layer(layer.fresh, X + 1e4)[0].std((0, 1)) for layer in both(api))
    assert abs(theirs - 1).max() > 0.1 and abs(ours - 1).max() < 1e-4


@difference("`axis_name` with uneven masks")
def test_uneven_masks(api):
    mask = np.broadcast_to(np.arange(5)[:, None] <= np.arange(8)[:, None, None], X.shape)
    theirs, ours = (
        jax.vmap(lambda x, m, f=f: f(f.fresh, x, mask=m)[1]["mean"], axis_name="i")(X, mask)[0]
        for f in both(api, momentum=0.0, axis_name="i")
    )
    assert abs(theirs - X.mean((0, 1), where=mask)).max() > 0.01
    close(ours, X.mean((0, 1), where=mask))


@difference("A `momentum` outside 0 to 1, or a negative `epsilon`")
def test_senseless_settings(api):
    for name, value in (("momentum", 9.0), ("epsilon", -1e-5)):
        stock = Layer(api, stock=True, **{name: value})
        assert np.isfinite(stock(stock.variables, X)[0]).all()
        with pytest.raises(ValueError, match=name):
            Layer(api, **{name: value})(stock.variables, X)


@pytest.mark.filterwarnings("ignore:scatter inputs")  # From Flax's own layer.
@difference("Running statistics stored in half precision")
def test_a_narrow_average(api):
    narrow = (
        {"force_float32_reductions": False, "param_dtype": jnp.bfloat16} if api == "linen" else {}
    )
    x = jnp.tile(jnp.bfloat16(np.array([[2], [4]])), (1, 3))

    def mean(layer, dtype):
        def step(_, variables):  # Flax 0.11's NNX layer widens them.
            return cast(variables | layer(variables, x)[1], dtype)

        first = cast(layer.fresh, "bfloat16")
        return jax.lax.fori_loop(0, 1000, step, step(0, first))["mean"][0]

    theirs, ours = both(api, momentum=0.99, **narrow)
    assert abs(mean(theirs, "bfloat16") - 3) > 0.3 and abs(mean(ours, "float32") - 3) < 1e-3
    huge = ours(cast(ours.fresh, "float16"), jnp.float16(1000) * (x - 3), momentum=0.27)[1]
    close(huge["var"], np.full(3, 730_000.27))


@needs_flax_12
@difference("NNX with `dtype=jnp.float16` or `bfloat16`", ["nnx"])
def test_a_narrow_dtype(api):
    theirs, ours = (
        layer(layer.fresh | {"var": jnp.full(3, 9e4)}, np.full((2, 3), 300, "f"))[0]
        for layer in both(api, training=False, dtype=jnp.float16)
    )
    assert (theirs == 0).all() and (ours == 1).all()


@difference("linen with float64 input and float32 statistics", ["linen"])
def test_float64_input(api):
    stock, ours = both(api)
    with support.precision_for("float64"):
        with pytest.raises(TypeError, match="carry"):
            scanned(stock, stock.variables, np.float64(X))
        assert scanned(ours, ours.variables, np.float64(X))[0]["mean"].dtype == np.float32
