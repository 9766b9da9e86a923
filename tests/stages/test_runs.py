"""These tests run whole fine-tunings in stages: beside PyTorch, resumed, and on several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import support
from tests.stages.common import (
    ADAMW,
    RUNS,
    STAGES,
    batch,
    bits,
    drawn,
    first_in,
    in_both_apis,
    rate,
)

pytestmark = pytest.mark.slow
STEPS = 5  # in each stage


@functools.cache
def _step(api):
    """Returns a compiled step that donates the run's arrays."""
    return jax.jit(RUNS[api].train, donate_argnums=0)


def train(run, api, stages):
    """Makes the call of each of these stages, and takes its steps."""
    for stage in stages:
        run.change(*STAGES[stage])
        for step in range(STEPS):
            run.tree = _step(api)(run.tree, *batch(stage * STEPS + step))
    return run


def _in_pytorch(torch):
    """Returns the arrays at the end of the same run in PyTorch, and each gradient's norm."""
    nn, values = torch.nn, drawn(0)

    def block():
        return nn.ModuleDict({"fc": nn.Linear(4, 4, bias=False), "bn": nn.BatchNorm1d(4)})

    model = nn.ModuleDict({"stem": block(), "body": block(), "head": nn.Linear(4, 2)})
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

    def tensor_at(path):
        layer, _, name = path.rpartition("/")
        return getattr(model.get_submodule(layer.replace("/", ".")), names.get(name, name))

    for path, value in values.items():
        tensor_at(path).data = torch.tensor(value.T.copy())
    optimizer, norms = torch.optim.AdamW(model["head"].parameters(), weight_decay=0.1), []
    for stage, training in enumerate([["head"], ["head", "body"], ["body"]]):
        for name, part in model.items():
            part.requires_grad_(name in training).train(name in training)
        if stage == 1:
            optimizer.add_param_group({"params": list(model["body"].parameters())})
        for step in range(stage * STEPS, (stage + 1) * STEPS):
            x, y = map(torch.tensor, batch(step))
            for name in ("stem", "body"):
                x = model[name]["bn"](model[name]["fc"](x)).tanh()
            optimizer.zero_grad()
            nn.functional.mse_loss(model["head"](x), y).backward()
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            for group in optimizer.param_groups:
                group["lr"] = rate(step)
            optimizer.step()
    return lambda path: tensor_at(path).detach().numpy().T, norms


@pytest.mark.peers
@in_both_apis
def test_a_run_in_stages_equals_pytorchs_adamw_with_added_groups(api, torch):
    want, norms = _in_pytorch(torch)
    assert max(norms[STEPS : 2 * STEPS]) > 0.5, "clipping must act while two groups train"
    for path, got in train(RUNS[api](ADAMW), api, range(3)).arrays().items():
        np.testing.assert_allclose(got, want(path), rtol=0, atol=5e-6, err_msg=path)


def _through_orbax(saved, blank, folder):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", blank)


def _through_bytes(saved, blank, folder):
    return serialization.from_bytes(blank, serialization.to_bytes(saved))


@first_in("linen")
@pytest.mark.parametrize(
    "through", [_through_orbax, pytest.param(_through_bytes, marks=pytest.mark.exhaustive)]
)
def test_a_run_that_is_resumed_after_its_second_stage_continues_exactly(api, through, tmp_path):
    whole, resumed = train(RUNS[api](ADAMW), api, [0, 1]), RUNS[api](ADAMW, seed=1)
    for call in STAGES[:2]:
        resumed.change(*call)
    resumed.load(through(whole.checkpoint(), resumed.checkpoint(), tmp_path))
    for run in (whole, resumed):
        run.tree = _step(api)(run.tree, *batch(99))
        train(run, api, [2])
    assert bits(resumed.checkpoint()) == bits(whole.checkpoint())


@in_both_apis
def test_the_order_of_two_calls_between_steps_does_not_change_the_layout(api):
    runs = [RUNS[api](ADAMW), RUNS[api](ADAMW)]
    for run, parts in zip(runs, [("stem", "body"), ("body", "stem")], strict=True):
        run.change("freeze", ["stem", "body"])
        for part in parts:
            run.change("unfreeze", part)
    transformations = [run.tree.tx if api == "linen" else run.tree[1].tx for run in runs]
    assert transformations[0] == transformations[1]


def test_resuming_with_fewer_calls_raises():
    whole, resumed = RUNS["linen"](ADAMW), RUNS["linen"](ADAMW)
    for call in [*STAGES[:2], ("unfreeze", "stem")]:
        whole.change(*call)
    for call in [STAGES[0], ("unfreeze", "*")]:
        resumed.change(*call)
    resumed.load(resumed.tree.replace(opt_state=whole.opt_state()))
    with pytest.raises(ValueError, match="repeat each of its calls"):
        resumed.descend(resumed.tree, drawn(1))


def _assert_same_arrays(got, want):
    for path in want:
        np.testing.assert_allclose(got[path], want[path], rtol=0, atol=2e-5, err_msg=path)


@pytest.mark.parametrize(
    ("api", "axis_type"),
    support.thinned(
        [("linen", "Auto")],
        [(api, axis_type) for api in RUNS for axis_type in ("Auto", "Explicit")],
    ),
)
def test_on_a_mesh_new_moments_are_sharded_like_their_parameters(api, axis_type):
    mesh = jax.make_mesh(
        (2,), ("model",), (getattr(AxisType, axis_type),), devices=jax.devices()[:2]
    )
    everywhere, by_column = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "model"))

    def shardings(tree):
        return jax.tree.map(lambda a: by_column if jnp.ndim(a) == 2 else everywhere, tree)

    run, plain = RUNS[api](ADAMW), RUNS[api](ADAMW)
    run.tree = jax.device_put(run.tree, shardings(run.tree))
    for stage, call in enumerate(STAGES[:2]):
        for each in (run, plain):
            each.change(*call)
        for array in jax.tree.leaves(run.opt_state()):
            assert array.sharding.is_equivalent_to(shardings(array), array.ndim)
        step = jax.jit(run.descend, donate_argnums=0)
        run.tree = step(run.tree, jax.device_put(drawn(stage), shardings(drawn(stage))))
        plain.tree = step(plain.tree, drawn(stage))
    _assert_same_arrays(run.arrays(), plain.arrays())


@first_in("nnx")
def test_a_state_that_is_replicated_for_pmap_changes_stage_as_it_is(api):
    """Adafactor's state depends on a parameter's rank, to which the devices' axis must not add."""
    tx = optax.adafactor(rate, min_dim_size_to_factor=2)
    run, plain = RUNS[api](tx), RUNS[api](tx)
    run.tree = jax.pmap(lambda _, tree: tree, in_axes=(0, None))(np.arange(2), run.tree)
    parallel = jax.pmap(functools.partial(run.train, axis="devices"), "devices", donate_argnums=0)
    for stage, call in enumerate(STAGES[:2]):
        for each in (run, plain):
            each.change(*call)
        run.tree = parallel(run.tree, *(np.stack([array] * 2) for array in batch(stage)))
        plain.tree = _step(api)(plain.tree, *batch(stage))
    second = {path: np.asarray(array)[1] for path, array in run.arrays().items()}
    _assert_same_arrays(second, plain.arrays())


@first_in("linen")
def test_three_stages_cost_no_more_arithmetic_or_memory_than_one(api):
    staged, plain = RUNS[api](ADAMW), RUNS[api](ADAMW)
    for call in [*STAGES[:2], ("unfreeze", "stem")]:
        staged.change(*call)
    sizes = [sum(a.nbytes for a in jax.tree.leaves(run.opt_state())) for run in (staged, plain)]
    assert sizes[0] == sizes[1] + 2 * 4  # Two more ages.

    def flops(run):
        """Counts for parameters so large that the arithmetic on the ages is lost in it."""
        large = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct([64 * n for n in jnp.shape(a)], jnp.result_type(a)),
            (run.tree, drawn(0)),
        )
        return support.flops(run.descend, *large)

    assert flops(staged) <= 1.01 * flops(plain)


@pytest.mark.exhaustive
def test_nnx_jit_follows_the_stages_and_may_change_them():
    inside, outside = RUNS["nnx"](ADAMW), RUNS["nnx"](ADAMW)

    def change(tree, call):
        run = RUNS["nnx"](ADAMW)
        run.tree = tree
        run.change(*call)

    step = nnx.jit(lambda tree, grads: inside.descend(tree, grads) and None)
    for stage, call in enumerate(STAGES[:2]):
        nnx.jit(functools.partial(change, call=call))(inside.tree)
        outside.change(*call)
        for run in (inside, outside):
            step(run.tree, drawn(stage))
    assert bits(inside.checkpoint()) == bits(outside.checkpoint())
