"""Each refusal leaves the target as it was, and says what to do."""

import ast
import pickle
import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbn
from tests.weights.common import (
    Holder,
    Net,
    as_variables,
    assert_holds,
    in_flax_form,
    linen_variables,
    refusal,
    state_dict,
)

always = pytest.mark.parametrize("strict", [True, False])


def suggested(error):
    return ast.literal_eval(re.search(r"suggest rename=(\{.*\})", str(error))[1])


def test_strict_lists_all_three_kinds_at_once():
    source = state_dict() | {"aux.weight": np.ones(2)}
    del source["conv.weight"]
    error = refusal(source, Net(classes=5))
    for part in ("conv/kernel", "aux/weight", "fc/kernel", "(3, 3)", "(3, 5)", "strict=False"):
        assert part in str(error)
    assert pickle.loads(pickle.dumps(error)).report == error.report


@always
@pytest.mark.parametrize("make_target", [Net, linen_variables])
def test_an_unknown_prefix_matches_nothing_and_gets_a_rename(strict, make_target):
    source = state_dict(prefix="encoder.trunk.")
    error = refusal(source, make_target(), strict=strict)
    assert "Nothing" in str(error)
    assert "encoder/trunk/conv/weight" in str(error)
    assert suggested(error) == {"encoder/trunk": ""}


@pytest.mark.parametrize(
    "old",
    [
        lambda name: name.replace("fc", "classifier.1"),
        lambda name: name.replace("conv", "0").replace("bn", "1").replace("fc", "4"),
        lambda name: "module.trunk." + name.replace("bn", "norm"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_suggested_rename_works(old, nested):
    source = {old(name): value for name, value in state_dict().items()}
    target = Holder(inner=Net()) if nested else Net()
    model, _ = jbn.transfer(source, target, rename=suggested(refusal(source, target)))
    assert_holds(model.inner if nested else model, in_flax_form())


def test_layers_of_equal_shape_get_no_suggestion():
    source = {"p.bias": np.ones(2), "q.bias": np.ones(2)}
    target = {"params": {"a": {"bias": jnp.ones(2)}, "b": {"bias": jnp.ones(2)}}}
    assert "suggest" not in str(refusal(source, target))


@always
@pytest.mark.parametrize(
    ("source", "where"),
    [
        ({"params": as_variables()["params"]}, None),
        (as_variables()["params"], None),
        ({k: v for k, v in state_dict().items() if "running" not in k}, None),
        ({k: v for k, v in state_dict().items() if "running_var" not in k}, None),
        (state_dict() | {"bn.running_var": np.ones(1)}, None),
        (state_dict(), ["*/scale", "*/bias"]),
    ],
)
def test_statistics_left_behind(strict, source, where):
    assert re.search(
        r"bn: .* without .*var", str(refusal(source, Net(), strict=strict, where=where))
    )


def test_nnx_parameters_alone_are_refused():
    assert "bn: bias, scale without" in str(
        refusal(nnx.state(Net(), nnx.Param), Net(), strict=False)
    )


def test_a_target_without_batch_stats_would_lose_them():
    error = refusal(state_dict(), {"params": linen_variables()["params"]}, strict=False)
    assert "bn: the target has no mean and var" in str(error)
    stateless = Net(norm=jbn.nnx.BatchNorm, track_running_stats=False)
    _, report = jbn.transfer(state_dict(), stateless, strict=False)
    assert report.unexpected == ["bn/running_mean", "bn/running_var"]


@always
@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("var", -1e-3, "negative"),
        ("var", -1e-60, "negative"),
        ("var", np.nan, "not finite"),
        ("var", np.inf, "not finite"),
        ("mean", -np.inf, "not finite"),
        ("mean", 1e60, "too large"),
    ],
)
def test_corrupt_statistics(strict, name, value, fault):
    source = state_dict(dtype=np.float64)
    source[f"bn.running_{name}"][1] = value
    message = str(refusal(source, Net(), strict=strict))
    assert re.search(f"bn/{name} .*{fault}.* channel 1", message)
    assert len(jbn.transfer(source, Net(), where=["conv", "fc"])[1].copied) == 3


@always
def test_a_live_source_with_another_epsilon(strict):
    message = str(refusal(Net(epsilon=1e-3), Net(), strict=strict))
    assert "bn: epsilon 0.001 in the source, 1e-05 in the target" in message


def test_epsilon_of_linen_variables_is_unknown_until_described():
    source = Net(epsilon=1e-3)
    with pytest.warns(UserWarning, match="epsilon 0.001") as caught:
        jbn.transfer(source, linen_variables())
    assert caught[0].filename == __file__
    jbn.transfer(source, linen_variables(), layers={"*": nn.BatchNorm(epsilon=1e-3)})
    assert "0.001" in str(refusal(source, linen_variables(), layers={"bn": nn.BatchNorm()}))


@always
def test_a_parameter_that_overflows_the_targets_dtype(strict):
    source = state_dict()
    source["bn.weight"][0] = 9e4
    assert "bn/scale" in str(refusal(source, Net(param_dtype=jnp.float16), strict=strict))


@pytest.mark.parametrize("dtype", [np.int8, np.complex64])
def test_values_of_another_kind_do_not_fit(dtype):
    source = state_dict() | {"fc.weight": np.ones((3, 3), dtype)}
    assert refusal(source, Net()).report.mismatched == ["fc/kernel"]


@always
def test_two_tensors_for_one_leaf(strict):
    source = state_dict(prefix="a.") | state_dict(1, prefix="b.")
    error = refusal(source, Net(), rename={"a": "", "b": ""}, strict=strict)
    assert "a/conv/weight and b/conv/weight" in str(error)


@always
@pytest.mark.parametrize("source", [{}, {"bn.num_batches_tracked": np.array(3)}])
def test_no_weights_at_all(strict, source):
    target = Net(norm=jbn.nnx.BatchNorm, momentum=None)
    assert "Nothing" in str(refusal(source, target, strict=strict))
