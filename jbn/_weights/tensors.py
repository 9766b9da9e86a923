"""The framework-neutral form of a set of weights."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

Key: TypeAlias = tuple[str, ...]
"""A path, cut into segments."""

Kind: TypeAlias = Literal[
    "linear", "conv", "conv_transpose", "depthwise", "embed", "batch_norm", "other_norm"
]

FLAX_NAMES = {
    "running_mean": "mean",
    "running_var": "var",
    "num_batches_tracked": "count",
    "moving_mean": "mean",
    "moving_variance": "var",
    "gamma": "scale",
    "beta": "bias",
    "embeddings": "embedding",
}
"""PyTorch's and Keras's names. `weight` is absent because its meaning depends on the layer."""

WEIGHT_NAMES = ("kernel", "scale", "embedding")
"""What Flax may call PyTorch's `weight`."""

COUNTERS = {"num_batches_tracked", "n_averaged", "step", "global_step", "epoch", "iteration"}
"""Step counters, which never make a transfer fail."""

COLLECTIONS = ("params", "batch_stats")
"""The linen collections whose names are left out of paths."""


@dataclasses.dataclass(frozen=True)
class LayerInfo:
    """What is known of the layer that owns a tensor. A file or a dict tells nothing."""

    kind: Kind | None = None
    epsilon: float | None = None
    transpose_kernel: bool | None = None
    in_rank: int | None = None  # For LinearGeneral: how many of the kernel's axes are inputs.
    by_rank: bool = False  # In linen variables, only a kernel's rank tells Dense from Conv.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array that is read only when it is needed."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], np.ndarray]  # May return a view of the source's memory.
    layer: LayerInfo = LayerInfo()
    container: Key = ()  # The state dict that holds it, in a checkpoint that nests several.
    identity: int | None = None  # Equal for the paths to one tied weight.


@dataclasses.dataclass
class Weights:
    """Tensors by path, in their own framework's names and layouts."""

    tensors: dict[Key, Tensor]
    lightning: bool = False  # Lightning puts an attribute name of the user's before each path.


def split(parts: Iterable[object]) -> Key:
    """Cuts keys at `.` and `/`, so that flat and nested checkpoints get the same paths."""
    return tuple(piece for part in parts for piece in re.split(r"[./]", str(part)) if piece)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which it does not import."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_array(value: object) -> bool:
    """Whether `value` is a concrete or abstract array of JAX or NumPy."""
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_abstract(value: object) -> bool:
    """Whether `value` has a shape and no data."""
    return isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)


def is_numeric(dtype: Any) -> bool:
    """False for RNG keys, strings and objects."""
    return jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, jnp.bool_)


def to_host(array: Any) -> np.ndarray:
    """The whole array, also if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def from_array(array: Any, path: Key) -> Tensor:
    """Wraps an array of JAX or NumPy."""

    def read() -> np.ndarray:
        if is_abstract(array):
            raise ValueError(
                f"{'/'.join(path)} has a shape but no values: it comes from `eval_shape` or is "
                "being traced. Pass a model with real weights, outside `jit`."
            )
        return to_host(array)

    return Tensor(tuple(array.shape), array.dtype, read)


def from_torch(tensor: Any, path: Key) -> Tensor:
    """Wraps a PyTorch tensor, also one of a type that only `ml_dtypes` gives NumPy."""
    torch = sys.modules["torch"]
    name = str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{'/'.join(path)} is not initialized: call the lazy module once first.")
    dtype = np.dtype(getattr(jnp, name)) if hasattr(jnp, name) else name

    def read() -> np.ndarray:
        if tensor.is_meta:
            raise ValueError(f"{'/'.join(path)} is on PyTorch's meta device and has no values.")
        host = tensor.detach().cpu().to_dense()
        if name == "bfloat16" or name.startswith("float8"):
            bits = torch.int16 if name == "bfloat16" else torch.int8
            return host.view(bits).numpy().view(dtype)
        return host.numpy(force=True)

    return Tensor(tuple(tensor.shape), dtype, read)
