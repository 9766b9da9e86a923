"""Every way of calling or copying a frozen model keeps it frozen, or raises."""

import copy
import dataclasses
import pickle
import threading

import flax
import flax.linen as nn
import pytest

from jbn.linen import convert, freeze
from tests.linen.nets import (
    BATCH,
    STATS,
    Block,
    Compact,
    Setup,
    changed,
    everything,
    filled,
    leaks,
)


def bound(function):
    def run(model, variables):
        module = model.bind(variables, mutable=STATS)
        return function(module), module.variables

    return run


def applied(method):
    return lambda model, variables: model.apply(variables, BATCH, method=method, mutable=STATS)


def apart(take):
    """Runs child `b` as a model of its own."""

    def run(model, variables):
        child, own = take(model.bind(variables).b)
        y, new = child.apply(own, BATCH, mutable=STATS)
        return y, {"batch_stats": variables["batch_stats"] | {"b": new["batch_stats"]}}

    return run


WAYS = {
    "class-method": applied(Setup.encode),
    "name": applied("encode"),
    "lambda": applied(lambda m, x: m.b.layers[0](x)),
    "bind": bound(lambda m: m(BATCH)),
    "bind-child": bound(lambda m: m.b(BATCH)),
    "bind-grandchild": bound(lambda m: m.b.layers[0](BATCH)),
    "bind-norm": bound(lambda m: m.b.layers[1](m.b.layers[0](BATCH))),
    "bind-class-method": bound(lambda m: Setup.encode(m, BATCH)),
    "nn-apply": lambda m, v: nn.apply(Setup.encode, m, mutable=STATS)(v, BATCH),
    "all-mutable": lambda m, v: m.apply(v, BATCH, mutable=True),
    "frozen-dict": lambda m, v: m.apply(flax.core.freeze(v), BATCH, mutable=STATS),
    "unbind-child": apart(lambda child: child.unbind()),
    "clone-child": apart(lambda child: (child.clone(), child.variables)),
    "unbind": lambda m, v: m.bind(v).unbind()[0].apply(v, BATCH, mutable=STATS),
}


@pytest.mark.parametrize("way", WAYS)
def test_no_way_of_calling_trains_a_frozen_part(way):
    variables = filled(Setup(), BATCH)
    inner = {path for path in everything(variables, "b/") if "layers_0" in path}
    # Only the kernel is left out, which shows that the call does reach the block.
    frozen = freeze(Setup(), "*", exclude="b/*/kernel")
    assert leaks(lambda v: WAYS[way](frozen, v), variables) == {p for p in inner if "kernel" in p}


def test_a_compact_method_named_through_its_class():
    variables, frozen = filled(Compact(), BATCH), freeze(Compact(), ["a", "b"])
    run = applied(Compact.encode)
    assert leaks(lambda v: run(frozen, v), variables) == everything(variables, "c/")
    with pytest.raises(RuntimeError, match=r"model\.encode\(x\)"):
        Compact.encode(frozen.bind(variables, mutable=STATS), BATCH)
    with pytest.raises(RuntimeError, match="would skip jbn"):
        nn.apply(Compact.encode, frozen, mutable=STATS)(variables, BATCH)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda m: pickle.loads(pickle.dumps(m)),
        copy.copy,
        copy.deepcopy,
        lambda m: m.clone(),
        lambda m: m.copy(),
        dataclasses.replace,
    ],
)
def test_copies_stay_frozen(duplicate):
    model = convert(freeze(Compact(), ["a", "b"]), unbiased=True)
    twin = duplicate(model)
    assert twin == model and hash(twin) == hash(model) and type(twin) is type(model)
    variables = filled(Compact(), BATCH)
    stats = twin.apply(variables, BATCH, mutable=STATS)[1]["batch_stats"]
    assert {path[0] for path in changed(variables["batch_stats"], stats)} == {"c"}


def test_other_models_and_threads_are_left_alone():
    other, moved = Block(), []
    variables = filled(other, BATCH)

    def run_other():
        new = other.apply(variables, BATCH, mutable=STATS)[1]
        moved.append(bool(changed(variables["batch_stats"], new["batch_stats"])))

    def method(model):
        run_other()
        thread = threading.Thread(target=run_other)
        thread.start()
        thread.join()

    freeze(other, "*").apply(variables, method=method)
    run_other()
    assert moved == [True] * 3
