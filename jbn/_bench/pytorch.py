"""The same cases in PyTorch, with its channels-last memory format where the case has it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbn._bench import networks
from jbn._bench.cases import Case
from jbn._bench.layers import EPSILON, MOMENTUM, Data, Layer
from jbn._bench.networks import Arrays, Network
from jbn._bench.programs import BOTH_WAYS
from jbn._extras import require

torch: Any = require("torch", "Timing PyTorch")
_F = torch.nn.functional

# The forward function, the tensors to differentiate, and the upstream gradient.
_Problem = tuple[Callable[[], Any], list[Any], Any]


def _tensor(array: Any, device: str) -> Any:
    values = torch.from_numpy(np.array(array, np.float32))
    return values.to(device, getattr(torch, str(array.dtype)))


def _norm(x: Any, vectors: list[Any], training: bool, residual: Any, activation: Any) -> Any:
    y = _F.batch_norm(x, *vectors, training, 1 - MOMENTUM, EPSILON)
    y = y if residual is None else y + residual
    return getattr(_F, activation)(y) if activation else y


def _layer(layer: Layer, data: Data, device: str) -> _Problem:
    x, scale, bias, residual, mean, var, dy = (
        None if array is None else _tensor(array, device)
        for array in (*data[:4], data.state.mean, data.state.var, data.dy)
    )

    def features_second(tensor: Any) -> Any:
        return None if tensor is None else tensor.movedim(layer.axis, 1)

    def forward() -> Any:
        vectors = [mean, var, scale, bias]
        y = _norm(features_second(x), vectors, True, features_second(residual), layer.activation)
        return y.movedim(1, layer.axis)

    return forward, [t for t in (x, scale, bias, residual) if t is not None], dy


def _network(network: Network, data: Arrays, device: str) -> _Problem:
    a = {path: _tensor(array, device) for path, array in sorted(data.items())}

    def unit(x: Any, conv: str, norm: str, stride: int, relu: bool, residual: Any) -> Any:
        kernel = a[f"{conv}/kernel"].permute(3, 2, 0, 1)
        kernel = kernel.to(x.dtype).contiguous(memory_format=torch.channels_last)
        h = _F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        vectors = [a[f"{norm}/{name}"] for name in ("mean", "var", "scale", "bias")]
        return _norm(h, vectors, network.uses_batch(norm), residual, "relu" if relu else None)

    def forward() -> Any:
        x = unit(a["images"].permute(0, 3, 1, 2), "conv1", "bn1", 2, True, None)
        x = _F.max_pool2d(x, 3, 2, 1)
        for index in (1, 2, 3, 4):
            x = networks.stage(unit, index, x)
        logits = x.mean((2, 3)) @ a["fc/kernel"].to(x.dtype) + a["fc/bias"].to(x.dtype)
        return -logits.float().log_softmax(-1)[:, 0].mean()

    return forward, [tensor for path, tensor in a.items() if network.trains(path)], None


def candidates(case: Case, direction: str, data: Any) -> dict[str, tuple[Any, Any, Any]]:
    """`call`, `wait` and `read` by name. Empty for a mask, or a device that PyTorch lacks."""
    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    on_gpu = device == "cuda"
    if (
        device is None
        or (on_gpu and not torch.cuda.is_available())
        or getattr(case, "masked", False)
    ):
        return {}
    torch.backends.cudnn.benchmark = True  # XLA tunes its convolutions too
    problem = (
        _layer(case, data, device) if isinstance(case, Layer) else _network(case, data, device)
    )
    forward, inputs, dy = problem
    for tensor in inputs:
        tensor.requires_grad_(direction == BOTH_WAYS)

    def calling(forward: Callable[[], Any]) -> Callable[[], list[Any]]:
        def call() -> list[Any]:
            y = forward()
            return [y, *(torch.autograd.grad(y, inputs, dy) if direction == BOTH_WAYS else ())]

        return call

    def wait(_: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    def read(tensors: list[Any]) -> list[np.ndarray]:
        return [tensor.detach().float().cpu().numpy() for tensor in tensors]

    forms = {"torch": forward}
    if on_gpu:
        torch.compiler.reset()  # past its limit of recompilations, it would silently run eagerly
        forms["torch-compile"] = torch.compile(forward, dynamic=False)
    return {name: (calling(form), wait, read) for name, form in forms.items()}
