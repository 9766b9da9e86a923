"""These tests cover `optimizer=`, and the ways in which an NNX model could be half frozen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jbn
from tests.advice.common import advice_of, run
from tests.nnx.common import Net, arrays, changed, needs_flax_12, normal, snapshot, with_refs
from tests.stages.common import ADAMW, STAGES, NnxNet, NnxRun, bits, drawn

X = normal((8, 4), mean=1)
descend = jax.jit(NnxRun.descend)


def after_two_stages(run):
    """Returns the model's arrays after one step in each of two stages."""
    for stage, call in enumerate(STAGES[:2]):
        run.change(*call)
        run.tree = descend(run.tree, drawn(stage))
    return run.arrays()


@pytest.mark.parametrize(
    "wrt", [jbn.nnx.AnyParam, nnx.All(nnx.Not(nnx.BatchStat), nnx.Variable)], ids=["any", "not"]
)
def test_a_filter_that_matches_frozen_parameters_follows_too(wrt):
    assert bits(after_two_stages(NnxRun(ADAMW, wrt=wrt))) == bits(after_two_stages(NnxRun(ADAMW)))


def test_an_optimizer_that_missed_a_call_catches_up():
    late, want = NnxRun(ADAMW), after_two_stages(NnxRun(ADAMW))
    for stage, (tool, where) in enumerate(STAGES[:2]):
        getattr(jbn.nnx, tool)(late.tree[0], where)
        late.change(tool, where)
        late.tree = descend(late.tree, drawn(stage))
    assert bits(late.arrays()) == bits(want)


def test_a_call_that_changes_no_parameter_leaves_the_optimizer_alone():
    each = NnxRun(optax.contrib.dog())
    each.tree = descend(each.tree, drawn(0))
    before = bits(each.tree[1])
    each.change("freeze", "*", params=False)
    each.change("unfreeze", [])
    assert bits(each.tree[1]) == before


@pytest.mark.exhaustive
def test_new_moments_are_refs_if_the_old_ones_are():
    each, want = NnxRun(ADAMW), after_two_stages(NnxRun(ADAMW))
    each.tree = with_refs(each.tree)
    for stage, call in enumerate(STAGES[:2]):
        each.change(*call)
        assert all(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(each.tree))
        each.descend(each.tree, drawn(stage))
    for path, got in arrays(each.tree[0]).items():
        np.testing.assert_allclose(got, want[path], rtol=0, atol=1e-6)


@pytest.mark.exhaustive
def test_an_abstract_run_changes_stage_so_that_a_checkpoint_can_fill_it():
    real, abstract = NnxRun(ADAMW), NnxRun(ADAMW)
    abstract.tree = nnx.eval_shape(lambda: NnxRun(ADAMW).tree)
    for each in (real, abstract):
        for call in STAGES[:2]:
            each.change(*call)
    abstract.load(real.checkpoint())
    assert bits(descend(abstract.tree, drawn(0)))[1] == bits(descend(real.tree, drawn(0)))[1]


@needs_flax_12
def test_annotated_parameters_are_unfrozen_outside_their_mesh_too():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    by_column = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(mesh):
        model = nnx.Linear(4, 4, kernel_init=by_column, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    jbn.nnx.freeze(model, "kernel", optimizer=optimizer)
    jbn.nnx.unfreeze(model, "kernel", optimizer=optimizer)
    assert optimizer.opt_state[0].mu["kernel"][...].sharding.shard_shape((4, 4)) == (4, 2)


def test_the_wrong_optimizer_is_refused():
    model, optimizer = NnxRun(ADAMW).tree
    before = snapshot(model), snapshot(optimizer)
    with pytest.raises(TypeError, match=r"expected the `nnx\.Optimizer`"):
        jbn.nnx.freeze(model, "stem", optimizer=ADAMW)
    with pytest.raises(ValueError, match="Pass the very model that the optimizer updates"):
        jbn.nnx.freeze(model.stem, "*", optimizer=optimizer)
    assert (snapshot(model), snapshot(optimizer)) == before
    model(X)  # Its variables were not retired.


def trained_by_one_step(model, transform=nnx.jit):
    """Returns the paths that a step changes."""
    before, optimizer = arrays(model), nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 3).sum())(model))

    transform(step)(model, optimizer)
    return {path for path in changed(before, model) if path.startswith("stem")}


FREEZES = {
    "all": dict(where="stem"),
    "statistics": dict(where="stem", params=False),
    "a kernel and statistics": dict(where=["stem/fc", "stem/bn/mean"]),
}


def frozen_net(name, cls=nnx.BatchNorm):
    model = Net(cls)
    jbn.nnx.freeze(model, **FREEZES[name])
    return model


@pytest.mark.parametrize("name", FREEZES)
def test_a_frozen_state_in_a_graphdef_with_jbns_norms_is_frozen_whole(name):
    frozen = frozen_net(name, jbn.nnx.BatchNorm)
    merged = nnx.merge(nnx.graphdef(Net(jbn.nnx.BatchNorm)), nnx.state(frozen))
    assert jbn.nnx.frozen_paths(merged) == jbn.nnx.frozen_paths(frozen)
    assert not trained_by_one_step(merged) & set(jbn.nnx.frozen_paths(frozen))


@pytest.mark.parametrize("name", FREEZES)
@pytest.mark.parametrize("transform", [nnx.jit, lambda step: step], ids=["jit", "eager"])
def test_a_frozen_state_in_a_graphdef_with_flaxs_norms_refuses_to_train(name, transform):
    merged = nnx.merge(nnx.graphdef(Net()), nnx.state(frozen_net(name)))
    before = arrays(merged)
    advice_of(lambda: trained_by_one_step(merged, transform), "merged with a graphdef")
    assert not changed(before, merged)


@pytest.mark.parametrize(("tool", "training"), [("convert", 0), ("unfreeze", 6)])
def test_the_advice_for_such_a_merge_keeps_all_of_the_freezing_or_none(tool, training):
    merged = nnx.merge(nnx.graphdef(Net()), nnx.state(frozen_net("all")))
    run(advice_of(lambda: trained_by_one_step(merged)), f"jbn.nnx.{tool}(", model=merged)
    assert len(trained_by_one_step(merged)) == training


@pytest.mark.parametrize("name", FREEZES)
def test_a_frozen_graphdef_with_a_fresh_state_raises_until_a_tool_settles_it(name):
    merged = nnx.merge(nnx.graphdef(frozen_net(name)), nnx.state(Net()))
    assert jbn.nnx.frozen_paths(merged) == []
    with pytest.raises(TypeError, match="freeze` again"):
        merged(X)
    jbn.nnx.unfreeze(merged)
    merged(X)
    assert merged.stem.bn.mean[...].all()


def test_loading_never_changes_what_is_frozen():
    frozen, fresh = frozen_net("all"), Net()
    nnx.update(fresh, nnx.state(frozen))
    nnx.update(frozen, nnx.state(Net()))
    assert (len(jbn.nnx.frozen_paths(frozen)), jbn.nnx.frozen_paths(fresh)) == (6, [])


def test_a_frozen_statistic_is_a_batch_stat_that_takes_assignments():
    model = frozen_net("all")
    assert "stem/bn/mean" in arrays(model, nnx.BatchStat)

    def assign(model):
        model.stem.bn.mean[...] += 1

    assign(model)
    nnx.jit(assign)(model)
    nnx.state(nnx.clone(model))["stem"]["bn"]["mean"][...] = jnp.zeros(4)
    assert model.stem.bn.mean[...].tolist() == [2] * 4


def test_frozen_statistics_stay_in_linens_batch_stats():
    model = nnx.bridge.ToLinen(lambda rngs: frozen_net("all"))
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), X))
    assert set(nn.meta.unbox(variables)["batch_stats"]["stem"]["bn"]) == {"mean", "var"}


def _by_follow(teacher, student):
    jbn.nnx.follow(teacher, student, 1.0)


def _by_update(teacher, student):
    nnx.update(teacher, nnx.to_pure_dict(nnx.state(student)))


def _by_assignment(teacher, student):
    teacher.head.kernel[...] = student.head.kernel[...]


@pytest.mark.parametrize(
    ("wrt", "copy"),
    [
        (nnx.All(nnx.Param, nnx.PathContains("head")), _by_follow),
        (nnx.All(nnx.Param, nnx.PathContains("head")), nnx.jit(_by_follow)),
        ((nnx.Param, nnx.LoRAParam), _by_update),
        (nnx.All(nnx.PathContains("head"), nnx.Not(jbn.nnx.Frozen)), _by_assignment),
        (nnx.PathContains("head"), _by_follow),
        (jbn.nnx.AnyParam, _by_follow),
    ],
)
def test_an_optimizers_own_update_may_move_a_frozen_teacher(wrt, copy):
    student, teacher = NnxNet(0), NnxNet(1)
    jbn.nnx.freeze(teacher, "*")

    class Teaching(nnx.Optimizer):
        def update(self, model, grads):
            super().update(model, grads)
            copy(teacher, model)

    Teaching(student, optax.sgd(0.1), wrt=wrt).update(student, nnx.state(student, wrt))
    np.testing.assert_array_equal(teacher.head.kernel[...], student.head.kernel[...])


def test_recalibrate_says_what_to_pass_for_a_train_state():
    graphdef, params, rest = nnx.split(NnxNet(), nnx.Param, ...)
    state = nnx.TrainState.create(graphdef, params=params, tx=ADAMW)
    advice_of(lambda: jbn.nnx.recalibrate(state, [X]), "nnx.merge(state.graphdef, state.params")
    model = nnx.merge(state.graphdef, state.params, rest)
    jbn.nnx.recalibrate(model, [X])
    assert model.stem.bn.mean[...].all()
