"""Each leaf gets the target's dtype and sharding, in a buffer of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from tests.weights.common import (
    Holder,
    Net,
    arrays,
    as_variables,
    assert_holds,
    in_flax_form,
    linen_variables,
    snapshot,
    state_dict,
)

donate = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)


def mesh(kind=AxisType.Auto):
    return Mesh(np.array(jax.devices()[2:5]), ("c",), axis_types=(kind,))


def placed(model, placement):
    nnx.update(model, jax.tree.map(lambda x: jax.device_put(x, placement(x)), nnx.state(model)))
    return model


PLACEMENTS = {
    "same device": lambda x: jax.devices()[0],
    "other device": lambda x: jax.devices()[3],
    "replicated": lambda x: NamedSharding(mesh(), P()),
    "by channel": lambda x: NamedSharding(mesh(), P(*[None] * (x.ndim - 1), "c")),
    "explicit": lambda x: NamedSharding(mesh(AxisType.Explicit), P("c")),
}


@pytest.mark.parametrize("kind", PLACEMENTS)
def test_a_subtree_moves_between_models_and_survives_donation(kind):
    source = Holder(old=jbn.transfer(state_dict(), Net())[0], other=Net(classes=7))
    target = placed(Holder(new=Net(), head=Net(seed=1)), PLACEMENTS[kind])
    head = snapshot(target.head)
    model, report = jbn.transfer(source, target, rename={"old": "new"}, where="new")
    assert len(report.copied) == 7
    for path, leaf in arrays(model).items():
        assert leaf.committed
        assert leaf.sharding.is_equivalent_to(arrays(target)[path].sharding, leaf.ndim)

    donate(arrays(source))
    donate(arrays(target))
    assert arrays(source)["old/bn/var"].is_deleted()
    assert_holds(model.new, in_flax_form())
    assert_holds(model.head, head)


def test_one_layer_from_a_sharded_model_onto_one_device():
    source = placed(jbn.transfer(state_dict(), Net())[0], PLACEMENTS["by channel"])
    layer, _ = jbn.transfer(source.bn, placed(Net().bn, lambda x: jax.devices()[7]))
    assert layer.var[...].devices() == {jax.devices()[7]}
    np.testing.assert_array_equal(layer.var[...], in_flax_form()["bn/var"])


def test_donating_the_result_spares_both_arguments():
    source, target = jbn.transfer(state_dict(), linen_variables())[0], linen_variables()
    before = snapshot(target)
    result, _ = jbn.transfer(source, target, where="bn")
    donate(result)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(result))
    assert_holds(source, in_flax_form())
    assert_holds(target, before)


def test_changing_a_numpy_source_later_changes_nothing():
    memory = np.ones(4096 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX adopts memory that is aligned like this.
    result, _ = jbn.transfer({"bias": memory[start:][:4096]}, {"bias": jnp.zeros(4096)})
    memory[:] = 5
    np.testing.assert_array_equal(result["bias"], 1)


def test_an_uncommitted_target_stays_free_to_move():
    with jax.default_device(jax.devices()[1]):
        target = jax.device_put(as_variables(1))
    model, _ = jbn.transfer(state_dict(), target, where="bn")
    for path, leaf in arrays(model).items():
        assert not leaf.committed
        assert leaf.devices() == arrays(target)[path].devices() == {jax.devices()[1]}


def test_an_abstract_target_may_name_its_sharding():
    sharding = NamedSharding(mesh(), P("c"))
    target = {"bias": jax.ShapeDtypeStruct((3,), jnp.bfloat16, sharding=sharding)}
    result, _ = jbn.transfer({"bias": np.arange(3.0)}, target)
    assert (result["bias"].sharding, result["bias"].dtype) == (sharding, jnp.bfloat16)


def test_under_a_mesh_that_is_set():
    def build():
        return {"bias": jnp.zeros(3, out_sharding=P("c")), "scale": jnp.zeros(3)}

    with jax.set_mesh(mesh(AxisType.Explicit)):
        real = build()
        for target in (real, jax.eval_shape(build)):
            result, _ = jbn.transfer({"bias": np.arange(3.0), "scale": np.ones(3)}, target)
            assert result["bias"].sharding.is_equivalent_to(real["bias"].sharding, 1)
            np.testing.assert_array_equal(result["bias"] + result["scale"], [1, 2, 3])
        outside, _ = jbn.transfer(real, real, where="bias")
        assert outside["scale"].sharding.is_equivalent_to(real["scale"].sharding, 1)


def test_each_leaf_keeps_the_targets_dtype():
    target = Net(param_dtype=jnp.bfloat16)
    model, _ = jbn.transfer(state_dict(dtype=np.float64), target)
    assert model.bn.scale[...].dtype == jnp.bfloat16
    for path, leaf in arrays(model).items():
        assert leaf.dtype == arrays(target)[path].dtype
        assert not leaf.weak_type
