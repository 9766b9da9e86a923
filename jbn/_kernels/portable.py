"""The form for CPU and TPU: plain sums, with every fusion left to the compiler."""

from jax import Array, lax

from jbn._kernels.anchor import sampled_mean
from jbn._kernels.kernel import Kernel
from jbn._kernels.layout import Layout


def _total(term: Array, layout: Layout) -> Array:
    return term.sum(layout.axes, keepdims=True)


KERNEL = Kernel(
    anchor=sampled_mean,
    total=_total,
    fence=lax.optimization_barrier,
    save_gate=lambda y, gate, layout: (y, gate),
    load_gate=lambda saved, shape: saved,
)
