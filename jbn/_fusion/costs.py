"""Whether a rewrite pays, by a count of the bytes that it saves and the arithmetic that it adds."""

from typing import Any, NamedTuple

from jbn._kernels.activations import RELU, Activation


class Machine(NamedTuple):
    """What the rules need to know of a platform.

    Attributes:
        half_rate: The operations of a bfloat16 product that take as long as moving one byte.
        full_rate: The same in full float32.
        finishes_products: A product can add a bias and a residual, and apply relu, as it writes.
    """

    half_rate: float
    full_rate: float
    finishes_products: bool


# Two thirds of an H100's peak arithmetic, over its bandwidth.
GPU = Machine(half_rate=200, full_rate=14, finishes_products=True)
CPU = Machine(half_rate=4, full_rate=4, finishes_products=False)
_STAYS_IN_CACHE = 2**18  # Further passes over so many bytes cost next to nothing.


class Site(NamedTuple):
    """A product and its norm. `output` and `kernel` are the abstract values of those arrays."""

    output: Any
    kernel: Any
    activation: Activation | None
    has_residual: bool
    is_dense: bool

    def is_one_call(self, machine: Machine) -> bool:
        """Whether the product can write the norm's output itself."""
        return machine.finishes_products and self.is_dense and self.activation in (None, RELU)


def folding_pays(machine: Machine, site: Site) -> bool:
    """Whether to scale the kernel at each step, in place of the product's output."""
    # A symbolic batch is taken to be large.
    if not isinstance(site.output.size, int) or _bytes(site.kernel) <= _STAYS_IN_CACHE:
        return True
    # The backward pass no longer reads the product, and the forward pass may not write it.
    saved = 1 + 2 * site.is_one_call(machine)
    # Where the kernel is cast anyway, scaling it joins that pass, and only its gradient costs more.
    added = 1 if site.kernel.dtype != site.output.dtype and machine.finishes_products else 5
    return saved * _bytes(site.output) > added * _bytes(site.kernel)


def input_statistics_pay(machine: Machine, site: Site, outputs: int) -> bool:
    """Whether to take the statistics of `outputs` channels from the product's input."""
    inputs, rows = site.kernel.size // outputs, site.output.size // outputs
    # Passes over the output: the sums, and what the backward pass no longer reads and writes.
    passes = 4 + 2 * site.is_one_call(machine) + site.has_residual
    if site.activation is None:
        passes += 2 - site.has_residual
    # Passes over the input: two to centre it, one for its covariance, and six for the gradient.
    per_row = site.output.dtype.itemsize * (passes * outputs - 9 * inputs)
    per_row -= 6 * inputs**2 / machine.half_rate
    once = 6 * inputs**2 * outputs / machine.full_rate + 10 * _bytes(site.kernel)
    return outputs > inputs and per_row > 0 and (not isinstance(rows, int) or rows * per_row > once)


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize
