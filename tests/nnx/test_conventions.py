"""Flax's own filters, variables and tools, on a model that jbn has worked on."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbn
from tests.nnx.common import Net, arrays, changed, close, norm, normal, roughen, snapshot

X = normal((8, 4))


def with_lora():
    model = Net()
    model.head = nnx.LoRA(4, 2, 2, base_module=model.head, rngs=nnx.Rngs(0))
    return model


@pytest.mark.parametrize(
    ("where", "exclude", "is_frozen"),
    [
        ("*", nnx.LoRAParam, lambda path: "lora" not in path),
        (nnx.PathContains("kernel"), None, lambda path: path.endswith("kernel")),
        (
            nnx.All(nnx.Param, nnx.PathContains(1)),
            None,
            lambda p: "/1/" in p and p[-3:] not in ("ean", "var"),
        ),
        ([nnx.LoRAParam, "stem"], None, lambda path: "lora" in path or "stem" in path),
    ],
)
def test_filters_select_before_and_after_freezing(where, exclude, is_frozen):
    model = with_lora()
    for _ in range(2):
        jbn.nnx.freeze(model, where, exclude=exclude)
        assert jbn.nnx.frozen_paths(model) == sorted(filter(is_frozen, arrays(model)))
    jbn.nnx.unfreeze(model, where, exclude=exclude)
    assert jbn.nnx.frozen_paths(model) == []


def test_a_filter_that_matches_nothing():
    with pytest.raises(ValueError, match=r"`exclude` has the filter .*LoRAParam"):
        jbn.nnx.freeze(Net(), "*", exclude=nnx.LoRAParam)


def test_revert_gives_the_stock_model_back():
    model, stock = roughen(with_lora()), roughen(with_lora())
    jbn.nnx.convert(model, implementation="gpu")
    jbn.nnx.freeze(model, ["stem", "head"])
    for _ in range(2):
        jbn.nnx.revert(model)
        assert snapshot(model)[1] == snapshot(stock)[1]
        kinds = ([type(node) for _, node in nnx.iter_graph(m)] for m in (model, stock))
        assert next(kinds) == next(kinds)
    close(model(X), stock(X), 0)


@pytest.mark.parametrize("option", [{"activation": "relu"}, {"momentum": None}, {"unbiased": True}])
def test_revert_refuses_what_flaxs_layer_lacks(option):
    model = nnx.Sequential(norm(4), norm(4, **option))
    jbn.nnx.freeze(model, "layers/0")
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"'layers/1' has `{next(iter(option))}="):
        jbn.nnx.revert(model)
    assert snapshot(model) == before


@pytest.mark.peers
def test_qwix_quantizes_a_reverted_model_as_a_stock_one():
    import qwix

    def quantized(model):
        model.eval()
        provider = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8")])
        return qwix.quantize_model(model, provider, X)

    model = roughen(Net())
    jbn.nnx.freeze(model, "stem")
    jbn.nnx.revert(model)
    ours, stock = quantized(model), quantized(roughen(Net()))
    dtypes = [[leaf.dtype for leaf in jax.tree.leaves(nnx.state(m))] for m in (ours, stock)]
    assert dtypes[0] == dtypes[1] and dtypes[0].count(jnp.int8) == 4
    close(ours(X), stock(X), 0)


@pytest.mark.skipif(not hasattr(nnx, "with_vars"), reason="uses what Flax 0.12 added")
@pytest.mark.parametrize(
    "tool",
    [
        jbn.nnx.convert,
        jbn.nnx.diagnose,
        lambda model: jbn.nnx.freeze(model, "*"),
        lambda model: jbn.nnx.recalibrate(model, [X]),
        lambda model: jbn.nnx.accumulate(model).__enter__(),
        lambda model: jbn.nnx.fuse(model)(X),
        lambda model: jbn.transfer(Net(), model),
    ],
)
def test_hijax_variables_get_one_refusal(tool):
    with pytest.raises(TypeError, match="experimental hijax variables"):
        tool(nnx.with_vars(Net(jbn.nnx.BatchNorm), hijax=True))


def test_follow_widens_statistics():
    target, source = norm(4), roughen(norm(4))
    nnx.update(target, jax.tree.map(lambda a: a.astype("bfloat16"), nnx.state(target)))
    before = arrays(target)
    jbn.nnx.follow(target, source, 1e-3)
    close(target.var[...], 0.999 + 1e-3 * source.var[...], 1e-6)
    assert changed(before, target) and target.scale[...].dtype == "bfloat16"


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no hijax variables")
def test_the_layer_runs_on_hijax_variables_as_flaxs_does():
    def after_a_step(api):
        with nnx.var_defaults(hijax=True):
            layer = api.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
        return layer(X), layer.mean[...], layer.var[...]

    close(after_a_step(jbn.nnx), after_a_step(nnx))


def test_accumulate_leaves_a_users_frozenset_alone():
    layer = norm(4)
    layer.tags = frozenset({"pooled", "other"})
    with jbn.nnx.accumulate(layer):
        layer(X)
    assert layer.tags == {"pooled", "other"}
