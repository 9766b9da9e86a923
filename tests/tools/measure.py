"""How each tool's time grows from 50 to 500 blocks. Run `python -m tests.tools.measure`."""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jbn
from tests.tools.zoo import LinenBlock, NnxBlock

X = jnp.arange(32.0).reshape(8, 4)


class InNnx(nnx.Sequential):
    def __call__(self, x):
        for block in self.layers:
            x = block(x, False)
        return x


class InLinen(nn.Module):
    blocks: int

    @nn.compact
    def __call__(self, x, train=False):
        for _ in range(self.blocks):
            x = LinenBlock()(x, train)
        return x


def accumulate(model):
    with jbn.nnx.accumulate(model):
        pass


def steps(blocks):
    model, other = (InNnx(*(NnxBlock() for _ in range(blocks))) for _ in range(2))
    tools = jbn.nnx
    yield "nnx convert", lambda: tools.convert(model)
    yield "nnx diagnose", lambda: tools.diagnose(model, X)
    yield "nnx recalibrate", lambda: tools.recalibrate(model, [X], call=lambda m, x: m(x))
    yield "nnx recalibrate, compiled", lambda: tools.recalibrate(model, [X])
    yield "nnx accumulate", lambda: accumulate(model)
    yield "nnx folded", lambda: tools.folded(model, X)
    yield "nnx freeze", lambda: tools.freeze(model, [f"layers/{i}/*" for i in range(blocks)])
    yield "nnx freeze by frozen_paths", lambda: tools.freeze(other, tools.frozen_paths(model))
    yield "nnx follow", lambda: tools.follow(other, model, 0.5)
    yield "nnx unfreeze", lambda: tools.unfreeze(model)

    stock, tools = InLinen(blocks), jbn.linen
    variables = stock.init(jax.random.key(0), X)
    frozen = tools.freeze(
        stock, [f"LinenBlock_{i}" for i in range(1, blocks)], exclude=nn.BatchNorm
    )
    tx, params = tools.skip_frozen(optax.sgd(0.1), frozen, variables=variables), variables["params"]
    yield "linen convert", lambda: tools.convert(stock).apply(variables, X)
    yield "linen freeze", lambda: frozen.apply(variables, X, True, mutable="batch_stats")
    yield "linen skip_frozen", lambda: tx.update(params, tx.init(params), params)
    yield "linen diagnose", lambda: tools.diagnose(stock, variables, X)
    yield (
        "linen recalibrate",
        lambda: tools.recalibrate(stock, variables, [X], call=lambda m, x: m(x)),
    )
    yield "linen accumulate", lambda: tools.commit(tools.accumulate(variables))


def seconds(blocks):
    found = {}
    for name, step in steps(blocks):
        start = time.process_time()
        step()
        found[name] = time.process_time() - start
    return found


if __name__ == "__main__":
    seconds(2)  # Compiles what does not depend on the number of blocks.
    few, many = seconds(50), seconds(500)
    for name in few:
        print(f"{name:28} {few[name]:6.2f} s {many[name]:6.2f} s {many[name] / few[name]:5.1f} x")
