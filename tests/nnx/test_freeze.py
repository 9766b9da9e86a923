import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import jbn
from tests.nnx.common import (
    Net,
    Stack,
    Wired,
    X,
    arrays,
    changed,
    close,
    linear,
    needs_flax_12,
    norm,
    normal,
    roughen,
    snapshot,
    stats,
)
from tests.support import flops

BATCH = normal((8, 4), mean=1)
TX = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, weight_decay=0.1))


def loss(model):
    return jnp.mean((model(BATCH)[:, :2] - jnp.sin(BATCH[:, :2])) ** 2)


@nnx.jit
def step(model, optimizer):
    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def test_100_adamw_steps_leave_the_frozen_part_alone_and_train_the_rest():
    model = Net()
    jbn.nnx.freeze(model, "body")
    model.train()
    before, optimizer = arrays(model), nnx.Optimizer(model, TX, wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(100)]
    assert losses[-1] < losses[0] / 3
    assert jbn.nnx.frozen_paths(model) == sorted(p for p in before if p.startswith("body"))
    assert changed(before, model) == {p for p in before if not p.startswith("body")}
    assert not [path for path in arrays(optimizer) if "body" in path]
    # Weight decay alone would have changed the stem too: it must have had gradients.
    assert arrays(optimizer)["opt_state/1/0/nu/stem/fc/kernel"].min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_scale": False, "use_bias": False}])
def test_under_scan_and_remat(options):
    model = Stack(**options)
    jbn.nnx.freeze(model, "*/bn")
    before = arrays(model)
    step(model, nnx.Optimizer(model, TX, wrt=nnx.Param))
    assert changed(before, model) == {"blocks/fc/kernel", "blocks/fc/bias"}


def in_train_mode(model):
    model.train()
    return model(X)


@pytest.mark.parametrize(
    "call",
    [
        in_train_mode,
        lambda m: m.layers[0](X, use_running_average=False),
        lambda m: m.layers[0](X, False, momentum=0.0),
        lambda m: (m.set_attributes(use_running_average=False, update_stats=True), m(X))[1],
        lambda m: nnx.jit(in_train_mode)(m),
        lambda m: in_train_mode(nnx.clone(m)),
        lambda m: in_train_mode(jax.tree.map(lambda leaf: leaf, m)),
        lambda m: (jbn.nnx.convert(m, unbiased=True), m(X))[1],
        pytest.param(lambda m: nnx.view(m, use_running_average=False)(X), marks=needs_flax_12),
    ],
)
def test_frozen_statistics_are_used_and_kept_in_any_mode(call):
    model = nnx.Sequential(norm(cls=nnx.BatchNorm))
    jbn.nnx.freeze(model, "*")
    close(call(model), X)
    close(stats(model.layers[0]), (0, 1), 0)


def test_plain_jax_grad_gives_frozen_parameters_zeros():
    def forward(m, x):
        kernel = m.fc.kernel
        return m.fc(x) + x @ kernel.T + x @ kernel.astype("float32") + x @ (kernel * 2)

    model = Wired(forward, fc=linear(4, 4))
    jbn.nnx.freeze(model, "fc/kernel")
    grads = arrays(jax.jit(jax.grad(loss))(model))
    assert not grads["fc/kernel"].any()
    assert grads["fc/bias"].any()


def test_a_frozen_prefix_has_no_backward_pass():
    model = Net()
    jbn.nnx.freeze(model, "*", exclude="head")
    graphdef, state = nnx.split(model)

    def work(function):
        return flops(lambda state: function(nnx.merge(graphdef, state)), state)

    assert work(nnx.grad(loss)) < 1.25 * work(loss)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "bn/bias bn/mean bn/scale bn/var fc/bias fc/kernel"),
        ({"params": "norms"}, "bn/bias bn/mean bn/scale bn/var"),
        ({"params": False}, "bn/mean bn/var"),
        ({"stats": False}, "bn/bias bn/scale fc/bias fc/kernel"),
        ({"exclude": "*/bias"}, "bn/mean bn/scale bn/var fc/kernel"),
        ({"exclude": lambda path: "/bn/" in path}, "fc/bias fc/kernel"),
    ],
)
def test_halves_freeze_and_unfreeze_separately(options, expected):
    expected = [f"stem/{name}" for name in expected.split()]
    model = Net()
    jbn.nnx.freeze(model, "stem", **options)
    assert jbn.nnx.frozen_paths(model) == expected
    assert type(model.body.layers[0].bn) is nnx.BatchNorm
    jbn.nnx.freeze(model, "*")
    jbn.nnx.unfreeze(model, "stem", **options)
    assert sorted(set(arrays(model)) - set(jbn.nnx.frozen_paths(model))) == expected


def test_unfreezing_restores_the_model():
    model = Wired(None, net=Net(jbn.nnx.BatchNorm), low_rank=nnx.LoRAParam(jnp.ones(2), tag="a"))
    before, plain = snapshot(model), jax.tree.map(jnp.copy, nnx.state(model))
    jbn.nnx.freeze(model, "*")
    jbn.nnx.freeze(model, "*")
    assert not arrays(model, nnx.Param)
    assert len(arrays(model, jbn.nnx.AnyParam)) == 15
    nnx.update(model, plain)
    assert type(model.low_rank) is jbn.nnx.Frozen
    jbn.nnx.unfreeze(model)
    assert type(model.low_rank) is nnx.LoRAParam
    assert snapshot(model) == before


def test_tied_weights_stay_tied_and_freeze_by_either_path():
    model = Wired(None, a=linear(4, 4), b=linear(4, 4))
    model.b.kernel = model.a.kernel
    with pytest.raises(ValueError, match="one tied variable"):
        jbn.nnx.freeze(model, "*", exclude="a")
    jbn.nnx.freeze(model, "b")
    assert model.a.kernel is model.b.kernel
    assert jbn.nnx.frozen_paths(model) == ["a/kernel", "b/bias", "b/kernel"]
    jbn.nnx.unfreeze(model)
    assert type(model.a.kernel) is nnx.Param


def test_paths_run_through_containers_and_cycles():
    model = Wired(None, parts=nnx.data({"a": [linear(4, 4)], "b": (norm(4),)}))
    model.parts["a"][0].parent = model
    jbn.nnx.freeze(model, ["parts/a/0/kernel", "parts/b/0/mean"])
    assert jbn.nnx.frozen_paths(model) == ["parts/a/0/kernel", "parts/b/0/mean", "parts/b/0/var"]


def test_freezing_again_after_loading():
    model, loaded = roughen(Net()), Net()
    jbn.nnx.freeze(model, ["stem", "*/bias"])
    nnx.update(loaded, nnx.state(model))
    jbn.nnx.freeze(loaded, jbn.nnx.frozen_paths(model))
    assert snapshot(loaded)[1] == snapshot(model)[1]
    assert jbn.nnx.frozen_paths(loaded) == jbn.nnx.frozen_paths(model)


def test_an_optimizer_from_before_freezing_raises():
    model = Net()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    jbn.nnx.freeze(model, "stem")
    with pytest.raises(ValueError, match="stem"):
        step(model, optimizer)


class Positive(nnx.Param):
    def __getitem__(self, key):
        return jnp.exp(super().__getitem__(key))


class Subclass(nnx.BatchNorm):
    pass


@pytest.mark.parametrize(
    ("where", "options", "error", "message"),
    [
        (["net/stem", "net/bdy"], {}, ValueError, "Did you mean 'net/body'"),
        ("net/head", {"params": "norms"}, ValueError, "nothing to freeze"),
        ("net", {"params": "norm"}, ValueError, "True, False or 'norms'"),
        ("net", {"params": False, "stats": False}, ValueError, "nothing to do"),
        (["net", "sub"], {}, TypeError, "'sub' is a Subclass"),
        (["net", "positive"], {}, TypeError, "lose its `__getitem__`"),
        (["net", "average"], {}, TypeError, "'average' is a `BatchStat` outside"),
    ],
)
def test_refusals_change_nothing(where, options, error, message):
    others = {"positive": Positive(X), "average": nnx.BatchStat(X)}
    model = Wired(None, net=Net(), sub=norm(4, Subclass), **others)
    before = snapshot(model)
    with pytest.raises(error, match=message):
        jbn.nnx.freeze(model, where, **options)
    assert snapshot(model) == before


def test_a_cell_can_be_run_twice():
    model = Net()
    for tool, where in [
        (jbn.nnx.freeze, []), (jbn.nnx.unfreeze, "*"), (jbn.nnx.convert, "*"),
        (jbn.nnx.freeze, "stem"), (jbn.nnx.unfreeze, "stem"),
    ]:  # fmt: skip
        tool(model, where)
        before, kernel = snapshot(model), model.head.kernel
        tool(model, where)
        assert snapshot(model) == before and model.head.kernel is kernel
    with pytest.raises(ValueError, match="matches nothing"):
        jbn.nnx.unfreeze(model, "stme")


def test_a_wrapped_linen_module_is_refused():
    wrapped = nnx.bridge.ToNNX(linen.BatchNorm(use_running_average=False), rngs=nnx.Rngs(0))
    model = nnx.Sequential(wrapped.lazy_init(X), norm())
    with pytest.raises(TypeError, match=r"jbn\.linen\.freeze"):
        jbn.nnx.freeze(model, "*")
    with pytest.raises(TypeError, match=r"jbn\.linen"):
        jbn.nnx.recalibrate(model, [X])
