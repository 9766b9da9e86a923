"""Running statistics that belong to a layer which is neither Flax's batch norm nor jbn's."""

import inspect
import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from jax.core import Tracer

from jbn._selection import leaves, paths

_NAME = re.compile(r"((?:.*_)?)(mean|var|variance)")
# Flax's `SpectralNorm` keeps these among the statistics, and they describe no data.
_OF_A_KERNEL = re.compile(r"(.*/)?(batch_stats/.*|kernel)/(u|sigma)")


def named_as_statistics(variables: Collection[str]) -> set[str]:
    """The paths that come in pairs, such as `running_mean` and `running_var`."""
    return {path for pair in pairs(variables).values() for path in pair}


def of_data(statistics: Iterable[str]) -> list[str]:
    """Those of the statistics' paths that may describe a layer's input."""
    return [path for path in statistics if not _OF_A_KERNEL.fullmatch(path)]


def pairs(statistics: Collection[str]) -> dict[str, tuple[str, str]]:
    """The paths of each mean and its variance, under a name for the two: that of their layer."""
    found: dict[tuple[str, str], dict[str, str]] = {}
    for path in statistics:
        layer, _, name = path.rpartition("/")
        if match := _NAME.fullmatch(name):
            found.setdefault((layer, match[1]), {})[match[2][:3]] = path
    named: dict[str, tuple[str, str]] = {}
    for (layer, _), pair in sorted(found.items()):
        if len(pair) == 2:
            named[pair["mea"] if layer in named else layer] = pair["mea"], pair["var"]
    return named


ADVICE = (
    "A hand-written norm gets `fuse`'s speed as it is. For the other tools, replace it by a "
    "`BatchNorm`, move its weights with `jbn.transfer`, and confirm with `jbn.compare` that the "
    "two models agree."
)


def warn(message: str) -> None:
    """Warns, and points at the user's own line."""
    frame, level, package = inspect.currentframe(), 1, str(Path(__file__).parents[1])
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def is_trained(state: Any) -> bool:
    """Whether a `State` may hold statistics from data, although it has counted no update."""
    if any(isinstance(leaf, Tracer) for leaf in state[:2]):
        return True
    mean, var, count = (leaves.to_host(leaf) for leaf in state)
    return not count.any() and bool(mean.any() or ((var != 0) & (var != 1)).any())


def warn_if_erased(layers: Collection[str]) -> None:
    """For layers that get `momentum=None`, with statistics for which `is_trained` holds."""
    if layers:
        warn(
            f"No update has been counted in {paths.listed(layers)}, so with `momentum=None` the "
            "first one will replace the statistics that are there. To keep "
            "those, give a `momentum`, or set each norm's `count` to the number of batches that "
            "they stand for."
        )


def warn_unconverted(statistics: Iterable[str]) -> None:
    """For `convert`, which was asked to take over the layers with these statistics."""
    if statistics := of_data(statistics):
        warn(
            f"`convert` leaves the layers that own {paths.listed(statistics)} as they are, because "
            "they are not `BatchNorm`s of this Flax API. Leave them out of `where`; for a bridged "
            f"model, convert it before you wrap it. {ADVICE}"
        )


def check_no_parameters(statistics: Iterable[str], parameters: Iterable[str]) -> None:
    """For `freeze(params="norms")`, which has selected these parameters of other layers."""
    owners = {path.rpartition("/")[0] for path in of_data(statistics)}
    if unknown := [path for path in parameters if path.rpartition("/")[0] in owners]:
        raise TypeError(
            f'`params="norms"` cannot tell whether {paths.listed(unknown)} belong to a batch norm: '
            "their layer has running statistics, but is no `BatchNorm`. Name them in `exclude`, "
            "and freeze them with `params=True` if they should not train."
        )
