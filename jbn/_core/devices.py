"""Where arrays are: comparing that with a target, and saying it in an error."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

PLATFORM_ALIASES = {"cuda": "gpu", "rocm": "gpu"}
_PLATFORMS = ("cpu", "gpu", "tpu")
_MOST_DEVICES_SHOWN = 8


class PlacementError(ValueError):
    """Arrays are not on the devices where they have to be."""


def _is_concrete(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, Tracer)


def is_committed(value: object) -> bool:
    """Whether `value` is an array that was put on its devices, and will not follow others."""
    return isinstance(value, jax.Array) and _is_concrete(value) and value.committed


def devices_of(sharding: Sharding) -> tuple[Any, ...]:
    """The devices in the order in which a program would be assigned to them."""
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sorted(sharding.device_set, key=lambda device: device.id))


def _label(devices: Iterable[Any]) -> str:
    names = [f"{device.platform}:{device.id}" for device in devices]
    if len(names) > _MOST_DEVICES_SHOWN:
        return (
            f"{', '.join(names[:_MOST_DEVICES_SHOWN])} and {len(names) - _MOST_DEVICES_SHOWN} more"
        )
    return ", ".join(names)


def _memory(sharding: Sharding) -> str:
    return sharding.memory_kind or "device"


def _is_abstract(sharding: Sharding) -> bool:
    return isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def has_devices_of(sharding: Sharding, target: Sharding) -> bool:
    """Whether the sharding has the target's devices. An abstract mesh accepts any."""
    return _is_abstract(target) or sharding.device_set == target.device_set


def is_offloaded(sharding: Sharding) -> bool:
    """Whether the array is in another kind of memory than its device computes in."""
    if _is_abstract(sharding) or sharding.memory_kind is None:
        return False
    local = next(iter(sharding.addressable_devices), None)
    return local is not None and sharding.memory_kind != local.default_memory().kind


def on_stand_ins(target: Any, assigned: Sequence[Any]) -> Any:
    """Moves a target from real devices to the stand-ins for an absent card, if those are assigned.

    `profile` does the same with the arrays, so an assertion then checks their layout. Any other
    target is returned as it is.
    """

    def is_stand_in(device: Any) -> bool:
        # A real device of another process may list no memory either.
        return device.process_index == jax.process_index() and not device.addressable_memories()

    if not is_stand_in(assigned[0]) or (isinstance(target, Sharding) and _is_abstract(target)):
        return target
    own = devices_of(target) if isinstance(target, Sharding) else [target]
    if is_stand_in(own[0]) or len(own) != len(assigned):
        return target
    if isinstance(target, NamedSharding):
        mesh = target.mesh
        cards = Mesh(np.reshape(assigned, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
        return NamedSharding(cards, target.spec)
    return assigned[0] if len(own) == 1 else target


def _describe(sharding: Sharding, memory: bool = False) -> str:
    """The kind of memory is named if it is unusual, or if asked for."""
    where = "the mesh" if _is_abstract(sharding) else _label(devices_of(sharding))
    where = f"{where} as {sharding.spec}" if isinstance(sharding, NamedSharding) else where
    return f"{where} in {_memory(sharding)} memory" if memory or is_offloaded(sharding) else where


def named_leaves(prefix: str, tree: object) -> list[tuple[str, Any]]:
    """Each leaf, with its path as Python would write it."""
    pairs = jax.tree.leaves_with_path(tree)
    return [(prefix + jax.tree_util.keystr(path), leaf) for path, leaf in pairs]


def check_together(**arguments: object) -> None:
    """Raises `PlacementError` if concrete arguments are committed to different devices."""
    committed = [a for a in jax.tree.leaves(arguments) if is_committed(a)]
    if len({(devices_of(a.sharding), is_offloaded(a.sharding)) for a in committed}) <= 1:
        return

    def where(leaf: object) -> str:
        if isinstance(leaf, jax.Array) and _is_concrete(leaf):
            return f"on {_describe(leaf.sharding)}{'' if leaf.committed else ' (free to move)'}"
        return "traced" if isinstance(leaf, jax.Array) else "in host memory (free to move)"

    lines = [
        f"  `{path}` is {where(leaf)}"
        for name, value in arguments.items()
        for path, leaf in named_leaves(name, value)
    ]
    raise PlacementError(
        "The arguments are committed to different devices or kinds of memory:\n"
        + "\n".join(lines)
        + "\nMove them to one device or mesh with `jax.device_put`."
    )


def checked_target(target: Any) -> Any:
    """A sharding, a device, or the name of a platform as JAX's devices give it."""
    if isinstance(target, Sharding | jax.Device):
        return target
    if not isinstance(target, str):
        raise TypeError(
            f"`target` is {target!r}: expected a platform name such as 'gpu', a device or a "
            "sharding. Wrap a PartitionSpec in `NamedSharding(mesh, spec)`."
        )
    platform = PLATFORM_ALIASES.get(target.lower(), target.lower())
    if platform not in (*_PLATFORMS, jax.default_backend().lower()):
        raise ValueError(f"`target` is {target!r}: expected one of the platforms {_PLATFORMS}.")
    return platform


def fits(sharding: Sharding, rank: int, target: Any) -> bool:
    """Whether an array with this sharding and rank is on the target."""
    has_left_its_card = is_offloaded(sharding) and devices_of(sharding)[0].platform != "cpu"
    if has_left_its_card and not isinstance(target, Sharding):
        return False
    if isinstance(target, str):
        return all(device.platform.lower() == target for device in sharding.device_set)
    if not isinstance(target, Sharding):
        return sharding.device_set == {target}
    if isinstance(target, NamedSharding) and any(tuple(target.spec)[rank:]):
        return False

    def padded(named: Any) -> tuple[Any, ...]:
        return (*named.spec, *[None] * rank)[:rank]

    if isinstance(target, NamedSharding) and _is_abstract(target):
        mesh = getattr(sharding, "mesh", None)  # The target names no devices, so any will do.
        if mesh is None or mesh.shape_tuple != target.mesh.shape_tuple:
            return False
        if _is_abstract(sharding):
            return padded(sharding) == padded(target)
        target = NamedSharding(mesh, target.spec)
    return sharding.is_equivalent_to(target, rank)


def refuse(misplaced: dict[str, Sharding | str], target: Any) -> None:
    """Raises for any `misplaced` leaves. It has each one's sharding, or else what the leaf is."""
    if not misplaced:
        return
    places = (target, *misplaced.values())
    memory = any(isinstance(place, Sharding) and is_offloaded(place) for place in places)
    advice = "Move them with `jax.device_put`."
    if not isinstance(target, str):
        target = _describe(target, memory) if isinstance(target, Sharding) else _label([target])
    elif target not in ("cpu", jax.default_backend()):
        extra = "cuda13" if target == "gpu" else target
        advice = (
            f"JAX runs on {jax.default_backend()} here. If the machine has a {target.upper()}, "
            f"install JAX's build for it (`pip install 'jax[{extra}]'`) "
            "and check the driver and JAX_PLATFORMS. `jbn info` shows what JAX found."
        )
    lines = "".join(
        f"  `{path}` is {place if isinstance(place, str) else 'on ' + _describe(place, memory)}\n"
        for path, place in misplaced.items()
    )
    raise PlacementError(f"Expected every array on {target}, but:\n{lines}{advice}")
