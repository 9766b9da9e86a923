"""The demo's model and training loop."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbn._cli import digits
from jbn._core.placement import assert_placement
from jbn._extras import require
from jbn._tools import paths
from jbn._tools.nnx_graph import Graph
from jbn.models import ResNet, resnet18
from jbn.nnx import convert, fuse
from jbn.nnx import freeze as freeze_paths

_PEAK_RATE = 3e-3


def build(weights: str | None, dtype: str, implementation: str | None, seed: int) -> ResNet:
    """A ResNet-18 with a new head for the digits."""
    model = resnet18(digits.CLASSES, weights=weights, dtype=jnp.dtype(dtype), rngs=nnx.Rngs(seed))
    convert(model, implementation=implementation)
    return model


def _arrays(model: ResNet) -> dict[str, Array]:
    return {path: v[...] for path, v in Graph.of(model, "freeze").variables.items()}


def freeze(model: ResNet, globs: Sequence[str]) -> dict[str, bytes]:
    """Freezes those paths, and returns the bytes of every array under them."""
    if not globs:
        return {}
    freeze_paths(model, list(globs))
    if not jax.tree.leaves(nnx.state(model, nnx.Param)):
        raise ValueError(f"--freeze {' '.join(globs)} leaves nothing to train: leave out `fc`.")
    arrays = _arrays(model)
    return {path: np.asarray(arrays[path]).tobytes() for path in paths.select(list(arrays), globs)}


def changed_since(model: ResNet, before: dict[str, bytes]) -> list[str]:
    """The paths whose arrays no longer have these bytes."""
    arrays = _arrays(model)
    return [path for path, old in before.items() if np.asarray(arrays[path]).tobytes() != old]


def fit(
    model: ResNet, batches: Iterator[digits.Images], steps: int, devices: Sequence[Any]
) -> None:
    """Trains with AdamW, each batch split over the devices."""
    progress = require("tqdm", "The progress bar").trange
    warm_up = steps // 10
    rate = optax.warmup_cosine_decay_schedule(0.0, _PEAK_RATE, warm_up, steps)
    model.train()
    optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))

    mesh = Mesh(np.array(devices), ("batch",))
    everywhere, by_example = (NamedSharding(mesh, PartitionSpec(*s)) for s in ((), ("batch",)))

    def loss_of(model: ResNet, batch: digits.Images) -> Array:
        logits = model(batch.pixels).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=everywhere)
    def step(state: nnx.State, batch: digits.Images) -> tuple[nnx.State, Array]:
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(fuse(loss_of))(model, batch)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    state = jax.device_put(state, everywhere)
    with progress(steps, desc="training", unit="step") as bar:
        for done in bar:
            state, loss = step(state, jax.device_put(next(batches), by_example))
            if not math.isfinite(loss):
                raise FloatingPointError(
                    f"The loss is {float(loss)} at step {done + 1}. Try `--dtype float32`."
                )
            bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
    assert_placement(state, everywhere)
    nnx.update((model, optimizer), state)


def accuracy(model: ResNet, images: digits.Images) -> float:
    """The share of images classified rightly, with running statistics."""
    model.eval()
    logits = nnx.jit(fuse(ResNet.__call__))(model, images.pixels)
    return float(np.mean(np.argmax(logits, axis=-1) == images.labels))
