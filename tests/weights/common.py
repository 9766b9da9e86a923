"""A small network, and its weights as each framework names them."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jbn


class Net(nnx.Module):
    """Its kernels are square, so only the layer's type can tell their layout."""

    def __init__(self, classes=3, norm=nnx.BatchNorm, seed=0, **options):
        rngs = nnx.Rngs(seed)
        self.conv = nnx.Conv(3, 3, (3, 3), use_bias=False, rngs=rngs)
        self.bn = norm(3, rngs=rngs, **options)
        self.fc = nnx.Linear(3, classes, rngs=rngs)

    def __call__(self, x):
        return self.fc(nnx.relu(self.bn(self.conv(x))).mean((1, 2)))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(3, (3, 3), use_bias=False, name="conv")(x)
        x = nn.BatchNorm(use_running_average=True, name="bn")(x)
        return nn.Dense(3, name="fc")(nn.relu(x).mean((1, 2)))


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


IMAGES = np.random.default_rng(9).normal(size=(2, 5, 5, 3)).astype(np.float32)
PATHS = ["bn/bias", "bn/mean", "bn/scale", "bn/var", "conv/kernel", "fc/bias", "fc/kernel"]


def linen_variables():
    return LinenNet().init(jax.random.key(0), IMAGES)


def state_dict(seed=0, prefix="", dtype=np.float32):
    """`Net` in PyTorch's names and layouts."""
    rng = np.random.default_rng(seed)
    floats = {
        "conv.weight": rng.normal(size=(3, 3, 3, 3)),
        "bn.weight": rng.normal(size=3),
        "bn.bias": rng.normal(size=3),
        "bn.running_mean": rng.normal(size=3),
        "bn.running_var": rng.uniform(0.5, 2, size=3),
        "fc.weight": rng.normal(size=(3, 3)),
        "fc.bias": rng.normal(size=3),
    }
    entries = {name: value.astype(dtype) for name, value in floats.items()}
    entries["bn.num_batches_tracked"] = np.array(7)
    return {prefix + name: value for name, value in entries.items()}


def in_flax_form(seed=0, dtype=np.float32):
    """What `state_dict` should become, by path."""
    source = {k: v.astype(np.float32) for k, v in state_dict(seed, dtype=dtype).items()}
    return {
        "conv/kernel": np.einsum("oihw->hwio", source["conv.weight"]),
        "bn/scale": source["bn.weight"],
        "bn/bias": source["bn.bias"],
        "bn/mean": source["bn.running_mean"],
        "bn/var": source["bn.running_var"],
        "fc/kernel": source["fc.weight"].T,
        "fc/bias": source["fc.bias"],
    }


def as_variables(seed=0):
    variables = {"params": {}, "batch_stats": {}}
    for path, value in in_flax_form(seed).items():
        layer, name = path.split("/")
        collection = "batch_stats" if name in ("mean", "var") else "params"
        variables[collection].setdefault(layer, {})[name] = value
    return variables


def arrays(model):
    """The arrays of an NNX model or of linen variables, by path."""
    is_nnx = isinstance(model, nnx.Module)
    tree = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState))) if is_nnx else model
    return {
        jax.tree_util.keystr(keys if is_nnx else keys[1:], simple=True, separator="/"): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def snapshot(model):
    return {path: np.array(leaf) for path, leaf in arrays(model).items()}


def assert_holds(model, expected):
    found = snapshot(model)
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        np.testing.assert_array_equal(found[path], value, err_msg=path, strict=True)


def refusal(source, target, **options):
    """The error of a transfer that must fail and leave the target as it was."""
    before = snapshot(target)
    with pytest.raises(jbn.TransferError) as caught:
        jbn.transfer(source, target, **options)
    assert_holds(target, before)
    return caught.value
