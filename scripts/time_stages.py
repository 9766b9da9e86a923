"""This script compares a training step after three stages with a plain one, in both APIs.

All parameters train in both, so they do the same work. The model is a wide network on a small
batch, in which the optimizer takes a large share of the time.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jbn
from jbn._bench.measure import Candidate

WIDTH, BLOCKS, BATCH = 512, 6, 64
X = jax.random.normal(jax.random.key(0), (BATCH, WIDTH))
# The layers of each stage. A block is a linear layer, a norm and a relu.
STAGES = [(12, 13, 15, 16), (6, 7, 9, 10), (0, 1, 3, 4)]
CLIP = optax.clip_by_global_norm(1.0)
ADAMW = optax.adamw(optax.cosine_decay_schedule(1e-4, 10_000))
OPTIMIZERS = {
    "clipping and AdamW": optax.chain(CLIP, ADAMW),
    "both in MultiSteps": optax.MultiSteps(optax.chain(CLIP, ADAMW), 2),
    "AdamW in apply_if_finite": optax.chain(CLIP, optax.apply_if_finite(ADAMW, 10)),
    "both in apply_if_finite": optax.apply_if_finite(optax.chain(CLIP, ADAMW), 10),
}
Run = tuple[Callable[[Any], Any], Any, Any]  # The step, its argument and the optimizer's state.


def in_linen(tx: Any, is_staged: bool) -> Run:
    """Returns a run with `jbn.linen.TrainState`."""
    blocks = [(nn.Dense(WIDTH), nn.BatchNorm(False), nn.relu) for _ in range(BLOCKS)]
    model = jbn.linen.convert(nn.Sequential([layer for block in blocks for layer in block]))
    variables = model.init(jax.random.key(0), X)
    state = jbn.linen.TrainState.create(model=model, variables=variables, tx=tx)
    if is_staged:
        state = state.freeze("*")
        for layers in STAGES:
            state = state.unfreeze([f"layers_{number}" for number in layers])

    def step(state: jbn.linen.TrainState) -> jbn.linen.TrainState:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            y, new = state.apply_fn(state.variables | {"params": params}, X, mutable="batch_stats")
            return jnp.mean((y - X) ** 2), new

        grads, new = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **new)

    return step, state, state.opt_state


def in_nnx(tx: Any, is_staged: bool) -> Run:
    """Returns a run with `nnx.Optimizer`."""
    rngs, layers = nnx.Rngs(0), []
    for _ in range(BLOCKS):
        layers += nnx.Linear(WIDTH, WIDTH, rngs=rngs), jbn.nnx.BatchNorm(WIDTH, rngs=rngs), nnx.relu
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    if is_staged:
        jbn.nnx.freeze(model, "*", optimizer=optimizer)
        for stage in STAGES:
            jbn.nnx.unfreeze(model, [f"layers/{number}" for number in stage], optimizer=optimizer)
    graphdef, state = nnx.split((model, optimizer))

    def step(state: nnx.State) -> nnx.State:
        model, optimizer = nnx.merge(graphdef, state)
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(X) - X) ** 2))(model))
        return nnx.state((model, optimizer))

    return step, state, optimizer.opt_state


def candidate(run: Run) -> Candidate:
    """Compiles the step with donation, and notes the figures that need no clock."""
    step, state, opt_state = run
    size = sum(array.nbytes for array in jax.tree.leaves(opt_state))
    compiled = jax.jit(step, donate_argnums=0).lower(state).compile()
    held = [state]

    def launch() -> Any:
        held[0] = compiled(held[0])
        return held[0]

    figures = {
        "optimizer state": size,
        "temporary memory": compiled.memory_analysis().temp_size_in_bytes,
        "FLOPs": compiled.cost_analysis()["flops"],
        "bytes accessed": compiled.cost_analysis()["bytes accessed"],
    }
    return Candidate(launch, jax.block_until_ready, figures)


def main() -> None:
    """Prints each figure of the staged step over that of the plain one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=300, help="timings of each (%(default)s)")
    turns = parser.parse_args().turns
    for api, build in (("linen", in_linen), ("NNX", in_nnx)):
        for name, tx in OPTIMIZERS.items():
            staged, plain = candidate(build(tx, True)), candidate(build(tx, False))
            ours, theirs = zip(
                *((staged.sample(), plain.sample()) for _ in range(turns)), strict=True
            )
            ratios = {
                "least time": min(ours) / min(theirs),
                "median time": statistics.median(ours) / statistics.median(theirs),
                **{key: staged.figures[key] / plain.figures[key] for key in plain.figures},
            }
            print(f"{api}, {name}:", ", ".join(f"{k} {v:.3f}" for k, v in ratios.items()))


if __name__ == "__main__":
    main()
