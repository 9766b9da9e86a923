"""Every tool on every kind of model gives the plain result, or speaks up and changes nothing."""

import contextlib
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jbn
from tests import support
from tests.layers.common import APIS, normal
from tests.nnx.common import close
from tests.tools.zoo import ARRAYS, MOMENTUM, Animal, rows

pytestmark = pytest.mark.slow
KINDS = [
    "nested", "shared", "scanned", "vmapped", "rematerialized", "bridged", "bridged jbn", "sharded",
    "hand-written", "closure", "broadcast",
]  # fmt: skip
ONLY_IN = {"closure": "nnx", "broadcast": "linen"}
BATCHES = [normal(8, 4, seed=5), normal(8, 4, seed=6, mean=-1)]
X = BATCHES[0]


def assert_statistics(animal, batches, momentum):
    """They have made one update from all that the batches bring to them."""
    runs = [animal.expected(x, True)[1] for x in batches]
    for path, got in animal.arrays().items():
        blocks, name = rows(path)
        if name in ("mean", "var"):
            seen = [np.concatenate([h for run in runs for h in run[i]]) for i in np.ravel(blocks)]
            new = np.squeeze([getattr(h, name)(0) for h in seen])
            close(got, momentum * ARRAYS[name][blocks] + (1 - momentum) * new, 1e-4)


def convert(animal, place):
    animal.change("convert", unbiased=True)
    close(animal(place(X), False), animal.expected(X, False)[0])
    close(animal(place(X), True), animal.expected(X, True)[0], 1e-4)
    for path, var in animal.arrays().items():
        if path.endswith("var"):
            for i, got in zip(np.ravel(rows(path)[0]), np.atleast_2d(var), strict=True):
                want = ARRAYS["var"][i]
                for h in animal.expected(X, True)[1][i]:
                    want = MOMENTUM * want + (1 - MOMENTUM) * h.var(0, ddof=1)
                close(got, want, 1e-4)


def train(animal, x, by_type=False):
    """One step of AdamW. Returns the paths that changed."""
    before, tx = animal.arrays(), optax.adamw(0.1)
    if animal.api == "nnx":
        optimizer = nnx.Optimizer(animal.model, tx, wrt=nnx.Param)
        optimizer.update(animal.model, nnx.grad(lambda m: (m(x, True) ** 3).sum())(animal.model))
    else:
        call = (lambda model: model.apply(animal.variables, x, False)) if by_type else None
        tx = jbn.linen.skip_frozen(tx, animal.model, variables=animal.variables, call=call)
        params = animal.variables["params"]
        state = tx.init(params)

        def loss(params):
            y, new = animal.model.apply(
                animal.variables | {"params": params}, x, True, mutable=["batch_stats"]
            )
            return (y**3).sum(), new

        grads, new = jax.grad(loss, has_aux=True)(params)
        updates = tx.update(grads, state, params)[0]
        animal.variables = new | {"params": optax.apply_updates(params, updates)}
    return {path for path, array in animal.arrays().items() if (array != before[path]).any()}


def freeze(animal, place):
    animal.change("freeze", "*", exclude="b0/fc")
    close(animal(place(X), True), animal.expected(X, False)[0])
    assert train(animal, place(X)) == {"b0/fc/kernel"}


def freeze_norms(animal, place):
    animal.change("freeze", "*", params="norms", stats=False)
    assert {rows(path)[1] for path in train(animal, place(X), True)} == {"kernel", "mean", "var"}


def train_only_norms(animal, place):
    animal.change("freeze", "*", exclude=(nnx if animal.api == "nnx" else nn).BatchNorm)
    changed = train(animal, place(X), True)
    assert changed == {path for path in animal.arrays() if "/bn/" in path}


def recalibrate(animal, place):
    batches = map(place, BATCHES)
    if animal.api == "nnx":
        wrap = nnx.jit if animal.kind != "closure" else lambda call: call
        jbn.nnx.recalibrate(animal.model, batches, call=wrap(lambda m, x: m(x, False)))
    else:
        animal.variables = jbn.linen.recalibrate(
            animal.model, animal.variables, batches, train=False
        )
    assert_statistics(animal, BATCHES, 0)


def accumulate(animal, place):
    if animal.api == "nnx":
        with jbn.nnx.accumulate(animal.model):
            for x in BATCHES:
                animal(place(x), True)
    else:
        model = animal.model if "bridged" in animal.kind else jbn.linen.convert(animal.model)
        if animal.kind == "bridged jbn":
            model = jbn.linen.convert(model, ["b0", "inner"])
        variables = jbn.linen.accumulate(animal.variables)
        for x in BATCHES:
            variables |= model.apply(variables, place(x), True, mutable=["batch_stats"])[1]
        animal.variables = jbn.linen.commit(variables)
    assert_statistics(animal, BATCHES, MOMENTUM)


def spoil(animal):
    animal.assign(lambda path, a: a * np.nan if "b1" in path and path.endswith("var") else a)
    animal.assign(lambda path, a: a + 50 if path.endswith("b0/bn/mean") else a)


def diagnose(animal, place):
    before = animal.arrays()
    given = (animal.variables,) if animal.api == "linen" else ()
    found = animal.tools.diagnose(animal.model, *given, place(X), False)
    assert len(found.rows) == sum(path.endswith("var") for path in before)
    kinds = {(problem.path[:2], problem.kind) for problem in found.problems}
    assert kinds >= {("b0", "stale"), ("b1", "non_finite")}
    assert support.same_bits(animal.arrays(), before)


def transfer(animal, place):
    other = Animal(animal.api, animal.kind)
    other.assign(lambda _, array: array + 1)
    if animal.api == "nnx":
        other.model = jbn.transfer(animal.model, other.model)[0]
    else:
        other.variables = jbn.transfer(animal.variables, other.variables)[0]
    close(other(place(X), False), animal.expected(X, False)[0])


def fuse(animal, place):
    animal.change("convert", "b0")
    if animal.api == "nnx":
        y = jbn.nnx.fuse(animal.model)(place(X), False)
    else:
        y = jbn.fuse(animal.model.apply)(animal.variables, place(X), False)
    close(y, animal.expected(X, False)[0])


def folded(animal, place):
    close(
        jbn.nnx.folded(animal.model, place(X), False)(place(X), False), animal.expected(X, False)[0]
    )


def follow(animal, place):
    other = Animal("nnx", animal.kind)
    other.assign(lambda _, array: array + 1)
    jbn.nnx.freeze(other.model, "b0")
    jbn.nnx.follow(other.model, animal.model, 0.25)
    close(other.arrays(), {path: array + 0.75 for path, array in animal.arrays().items()})


TOOLS = {
    tool.__name__: tool
    for tool in (convert, freeze, freeze_norms, train_only_norms, recalibrate, accumulate, diagnose,
                 transfer, fuse, folded, follow)
}  # fmt: skip
# A tool may not see into a layer that is no `BatchNorm` of its API. It must then name it.
BLIND = ("convert", "freeze", "freeze_norms", "train_only_norms", "recalibrate", "accumulate")
REFUSED = {
    (api, kind, tool) for api in APIS for kind in KINDS[5:9] for tool in BLIND if kind != "sharded"
}
REFUSED -= {(api, "bridged jbn", "recalibrate") for api in APIS}
REFUSED -= {("linen", "bridged jbn", "accumulate")}
# A copy of the model would run the original's layers.
REFUSED |= {("nnx", "closure", tool) for tool in ("recalibrate", "diagnose", "transfer", "folded")}
# Flax's own `grad` cannot update a layer that is reached through a closure.
UNTRAINABLE = {("nnx", "closure", tool) for tool in BLIND[1:4]}


def exists(api, kind, tool):
    is_for_nnx = tool in ("folded", "follow")
    return (
        ONLY_IN.get(kind, api) == api
        and (api == "nnx" or not is_for_nnx)
        and (api, kind, tool) not in UNTRAINABLE
    )


GRID = [case for case in itertools.product(APIS, KINDS, TOOLS) if exists(*case)]
CHOSEN = GRID[::9] + [
    case for case in GRID if case[1] in ("bridged jbn", "broadcast") and case[2] == "recalibrate"
]
CHOSEN += [
    ("linen", "hand-written", "diagnose"),
    ("linen", "bridged", "freeze"),
    ("nnx", "closure", "transfer"),
]


@pytest.mark.parametrize(("api", "kind", "tool"), support.thinned(CHOSEN, GRID))
def test_tool(api, kind, tool):
    animal, place = Animal(api, kind), jnp.asarray
    with contextlib.ExitStack() as stack:
        if kind == "sharded":
            mesh = jax.make_mesh((4, 2), ("d", "m"), axis_types=(AxisType.Explicit,) * 2)
            stack.enter_context(jax.set_mesh(mesh))
            animal.assign(lambda _, array: jax.device_put(array, P()))
            place = lambda x: jax.device_put(x, P("d"))  # noqa: E731
        if tool == "diagnose":
            spoil(animal)
        if (api, kind, tool) not in REFUSED:
            return TOOLS[tool](animal, place)
        before = animal.arrays()
        with pytest.raises(
            (TypeError, UserWarning), match=r"'b1/|'second' is a function|only jbn's layers"
        ):
            TOOLS[tool](animal, place)
        assert support.same_bits(animal.arrays(), before)
