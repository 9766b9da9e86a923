"""What `jbn bench` measures."""

from jbn._bench.layers import Layer
from jbn._bench.networks import MODES, Network

Case = Layer | Network


def standard(batch: int, side: int, dtype: str, *, both_poolings: bool) -> list[Case]:
    """ResNet-50's layers, awkward layers, then whole networks on images `side` pixels wide."""
    return [
        Layer((batch, 112, 112, 64), dtype),
        Layer((batch, 56, 56, 64), dtype, activation=None),
        Layer((batch, 56, 56, 64), dtype),
        Layer((batch, 56, 56, 64), dtype, activation="silu"),
        Layer((batch, 56, 56, 256), dtype, residual=True),
        Layer((batch, 28, 28, 128), dtype),
        Layer((batch, 28, 28, 512), dtype, residual=True),
        Layer((batch, 14, 14, 256), dtype),
        Layer((batch, 7, 7, 512), dtype),
        Layer((batch, 7, 7, 2048), dtype, residual=True),
        Layer((batch * 64, 1024), dtype),
        Layer((batch, 64, 56, 56), dtype, axis=1),
        Layer((batch, 2003, 61), dtype),
        Layer((batch, 56, 56, 64), dtype, masked=True),
        *(Network(mode, batch, side, dtype) for mode in MODES),
        *(Network(mode, batch, side, dtype, True) for mode in MODES if both_poolings),
    ]
