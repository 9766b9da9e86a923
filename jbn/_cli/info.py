"""Show the versions, the devices that JAX found, and the implementation picked."""

import argparse
import os
import shutil
from collections.abc import Sequence
from typing import Any

import jax

from jbn._bench.machine import versions
from jbn._kernels.table import name_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def local_devices() -> list[Any]:
    """Starts JAX, and returns this process's devices."""
    try:
        return jax.local_devices()
    except RuntimeError as error:
        raise OSError(f"JAX could not start: {error}") from None


def describe(devices: Sequence[Any]) -> str:
    """The devices, and the implementation that they get."""
    first = devices[0]
    kind = "" if first.device_kind == first.platform else f" ({first.device_kind})"
    found = f"{len(devices)} x {first.platform}{kind}"
    return f"device: {found}\nimplementation: {name_for(first.platform)}"


def run(args: argparse.Namespace) -> int:
    """Prints the report."""
    for name, version in versions().items():
        print(f"{name}: {version}")
    for variable in ("JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES"):
        if variable in os.environ:
            print(f"{variable}: {os.environ[variable]}")
    devices = local_devices()
    print(describe(devices))
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        print(
            "NVIDIA's tools are installed, but JAX runs on the CPU. If there is a GPU, "
            "run `pip install 'jax[cuda13]'` and leave JAX_PLATFORMS unset."
        )
    return 0
