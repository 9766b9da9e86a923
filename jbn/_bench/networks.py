"""Gradients of a whole ResNet-50, as jbn and as Flax compute them from the same arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jbn._bench.layers import EPSILON, MOMENTUM
from jbn._core.batch_norm import batch_norm
from jbn._core.fold import fold
from jbn._core.state import State, init_state
from jbn.models import resnet50
from jbn.models._small_maps import convolve
from jbn.nnx import freeze

Arrays = dict[str, Any]  # by path, as in layer1/0/bn1/scale
MODES = ("all trainable", "statistics fixed", "half frozen", "all frozen")
_EARLY = ("conv1", "bn1", "layer1", "layer2")
_DEPTHS = (3, 4, 6, 3)


class Network(NamedTuple):
    """One gradient of ResNet-50. With all frozen, the gradient is the input's.

    `same_pooling` pads the stem's max pooling as Flax's "SAME" does, and not as torchvision does.
    That one choice changes what XLA stores of the largest map.
    """

    mode: str
    batch: int
    side: int
    dtype: str
    same_pooling: bool = False

    @property
    def label(self) -> str:
        """The case in a few words."""
        pooling = " (SAME pooling)" if self.same_pooling else ""
        return f"ResNet-50 {self.batch}x{self.side}x{self.side} {self.mode}{pooling}"

    def is_frozen(self, path: str) -> bool:
        """Whether the layer at this path is frozen."""
        early = path.partition("/")[0] in _EARLY
        return self.mode == "all frozen" or (self.mode == "half frozen" and early)

    def trains(self, path: str) -> bool:
        """Whether the array at this path gets a gradient."""
        if path == "images":
            return self.mode == "all frozen"
        return path.endswith(("kernel", "scale", "bias")) and not self.is_frozen(path)

    def uses_batch(self, path: str) -> bool:
        """Whether the norm at this path uses batch statistics."""
        return self.mode != "statistics fixed" and not self.is_frozen(path)


def _by_path(model: nnx.Module) -> Arrays:
    return {"/".join(map(str, path)): v for path, v in nnx.to_flat_state(nnx.state(model))}


def _abstract_model(network: Network, recompute: bool = False) -> Any:
    dtype = jnp.dtype(network.dtype)
    return nnx.eval_shape(lambda: resnet50(dtype=dtype, recompute=recompute, rngs=nnx.Rngs(0)))


def shapes(network: Network) -> Arrays:
    """The shapes and dtypes of `data`."""
    size = (network.batch, network.side, network.side, 3)
    leaves = {p: jax.tree.leaves(v)[0] for p, v in _by_path(_abstract_model(network)).items()}
    return leaves | {"images": jax.ShapeDtypeStruct(size, jnp.dtype(network.dtype))}


def data(network: Network) -> Arrays:
    """Seeded weights and images. Small scales on the residual branches keep gradients tame."""
    rng = np.random.default_rng(0)

    def fill(path: str, spec: jax.ShapeDtypeStruct) -> Array:
        if path == "images" or path.endswith("kernel"):
            fan_in = 2 if path == "images" else np.prod(spec.shape[:-1])
            values = rng.standard_normal(spec.shape, np.float32) * np.sqrt(2 / fan_in)
        else:
            value = 0.2 if path.endswith("bn3/scale") else path.endswith(("scale", "var"))
            values = np.full(spec.shape, value, np.float32)
        return jnp.asarray(values, spec.dtype)

    return {path: fill(path, spec) for path, spec in shapes(network).items()}


# (x, convolution's path, norm's path, stride, relu, residual) -> y
Unit = Callable[[Any, str, str, int, bool, Any], Any]


def stage(unit: Unit, index: int, x: Any) -> Any:
    """The blocks of `layer1` to `layer4`, in any framework."""
    for block in range(_DEPTHS[index - 1]):
        at, stride = f"layer{index}/{block}/", 2 if block == 0 and index > 1 else 1
        h = unit(x, at + "conv1", at + "bn1", 1, True, None)
        h = unit(h, at + "conv2", at + "bn2", stride, True, None)
        if block == 0:
            x = unit(x, at + "downsample/0", at + "downsample/1", stride, False, None)
        x = unit(h, at + "conv3", at + "bn3", 1, True, x)
    return x


def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    layout = ("NHWC", "HWIO", "NHWC")
    return convolve(x, kernel.astype(x.dtype), (stride,) * 2, padding, dimension_numbers=layout)


def _flax_unit(network: Network, a: Arrays, new: Arrays, *call: Any) -> Array:
    x, conv, norm, stride, relu, residual = call
    module = linen.BatchNorm(not network.uses_batch(norm), -1, MOMENTUM, EPSILON, x.dtype)
    variables = {
        "params": {name: a[f"{norm}/{name}"] for name in ("scale", "bias")},
        "batch_stats": {name: a[f"{norm}/{name}"] for name in ("mean", "var")},
    }
    h = checkpoint_name(_convolve(x, a[f"{conv}/kernel"], stride), "convolution")
    y, updated = module.apply(variables, h, mutable="batch_stats")
    if network.uses_batch(norm):
        new |= {f"{norm}/{name}": value for name, value in updated["batch_stats"].items()}
    y = y if residual is None else y + residual
    return jax.nn.relu(y) if relu else y


def _jbn_unit(network: Network, a: Arrays, new: Arrays, *call: Any) -> Array:
    x, conv, norm, stride, relu, residual = call
    kernel = a[f"{conv}/kernel"]
    scale, bias, mean, var = (a[f"{norm}/{name}"] for name in ("scale", "bias", "mean", "var"))
    state = State(mean, var, jnp.zeros_like(mean, jnp.int32))
    options = {"residual": residual, "activation": "relu" if relu else None, "momentum": MOMENTUM}
    if network.uses_batch(norm):
        h = _convolve(x, kernel, stride)
        y, state = batch_norm(h, scale, bias, state, training=True, **options)
        new |= {f"{norm}/mean": state.mean, f"{norm}/var": state.var}
        return y
    kernel, bias = fold(kernel, None, scale, bias, state)
    h, identity = _convolve(x, kernel, stride), init_state(bias.shape)
    return batch_norm(h, None, bias, identity, training=False, epsilon=0, **options)[0]


def _from_units(
    unit: Callable[..., Array],
    network: Network,
    a: Arrays,
    policy: Callable[..., bool] | None = None,
) -> tuple[Array, Arrays]:
    def part(stages: tuple[int, ...], a: Arrays, x: Array) -> tuple[Array, Arrays]:
        new: Arrays = {}
        bound = functools.partial(unit, network, a, new)
        if 1 in stages:
            padding: Any = "SAME" if network.same_pooling else ((1, 1), (1, 1))
            x = linen.max_pool(bound(x, "conv1", "bn1", 2, True, None), (3, 3), (2, 2), padding)
        for index in stages:
            x = stage(bound, index, x)
        return x, new

    run = jax.checkpoint(part, policy=policy, static_argnums=0) if policy else part
    x, statistics = a["images"], {}
    for stages in ((1, 2), (3,), (4,)):  # the parts that jbn's ResNet recomputes
        x, new = run(stages, a, x)
        statistics |= new
    return x.mean((1, 2)) @ a["fc/kernel"].astype(x.dtype) + a["fc/bias"].astype(
        x.dtype
    ), statistics


def _from_model(network: Network, recompute: bool) -> Callable[[Arrays], tuple[Array, Arrays]]:
    model = _abstract_model(network, recompute)
    if network.mode != "all trainable":
        where = list(_EARLY) if network.mode == "half frozen" else "*"
        freeze(model, where, params=network.mode != "statistics fixed")
    graph, state = nnx.split(model)
    order, structure = list(_by_path(model)), jax.tree.structure(state)

    def forward(a: Arrays) -> tuple[Array, Arrays]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, [a[path] for path in order]))
        logits = model(a["images"])
        moved = (p for p in order if p.endswith(("mean", "var")) and network.uses_batch(p))
        variables = _by_path(model)
        return logits, {path: variables[path][...] for path in moved}

    return forward


def _gradient(network: Network, forward: Callable[[Arrays], Any]) -> Callable[[Arrays], Any]:
    def step(a: Arrays) -> Any:
        def loss(trained: Arrays) -> tuple[Array, Arrays]:
            logits, statistics = forward(a | trained)
            return -jax.nn.log_softmax(logits.astype(jnp.float32))[:, 0].mean(), statistics

        trained = {path: array for path, array in a.items() if network.trains(path)}
        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(trained)
        return value, statistics, grads

    return step


def candidates(network: Network) -> dict[str, Callable[[Arrays], Any]]:
    """Functions from `data` to the loss, the new statistics and the gradients."""
    flax = functools.partial(_from_units, _flax_unit, network)
    functions = functools.partial(_from_units, _jbn_unit, network)
    forwards: dict[str, Any] = {"jbn-functions": functions, "flax": flax}
    if not network.same_pooling:
        forwards = {"jbn": _from_model(network, recompute=False)} | forwards
        if network.mode == "all trainable":
            policy = jax.checkpoint_policies.save_only_these_names("convolution")
            forwards["jbn-recompute"] = _from_model(network, recompute=True)
            forwards["flax-checkpoint"] = functools.partial(flax, policy=policy)
    return {name: _gradient(network, forward) for name, forward in forwards.items()}
