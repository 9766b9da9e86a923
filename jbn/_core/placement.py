"""The public `assert_placement`, and the equation that stands for it in a traced program.

Each fact is checked as soon as it is known. Explicit shardings and kinds of memory are in a value's
type, so they are checked while tracing. The platform and the devices are known while lowering. Only
the layout on Auto mesh axes has to wait for the compiler. Up to lowering, no cache can skip a
check: JAX's caches in memory are keyed on these facts, and its cache on disk comes later.
"""

import functools
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.backend import backends
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jbn._compat.jax_versions import on_one_device
from jbn._core import devices
from jbn._core.devices import PlacementError, fits, refuse


def assert_placement(tree: object, target: Any) -> None:
    """Raises `PlacementError`, naming every leaf of `tree` that is not on `target`.

    NumPy arrays and Python numbers are misplaced, and None passes. Inside `jit`, the check is made
    before the program runs, and adds no operation to it. A platform can be checked under every
    transform. A device or a sharding cannot be checked under `shard_map` or `pmap`, and under
    `jax.export` only on Explicit mesh axes: there the call raises. `eval_shape` places nothing, so
    it passes there, unless the arrays' types already rule the target out.

    Inside `jit`, JAX has already moved each argument to the program's devices. So a copy at every
    step, as of a NumPy batch, shows only in a check outside.

    A platform costs nothing if it is the only one that JAX has started, as with
    `JAX_PLATFORMS=cuda`. Any other target makes each call of the program slower to dispatch.

    Args:
        tree: Any pytree, such as a `State`, a batch or a model's variables.
        target: A platform name such as `"gpu"`, a device, or a sharding. An array that was
            offloaded to host memory does not count as on its accelerator.

    Examples:
        >>> import jax, jbn
        >>> jbn.assert_placement(jbn.init_state(4), jax.default_backend())
    """
    target = devices.checked_target(target)
    misplaced, traced = {}, {}
    for path, leaf in devices.named_leaves("tree", tree):
        leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
        if isinstance(leaf, Tracer):
            traced[path] = leaf
        elif not isinstance(leaf, jax.Array):
            kind = "a NumPy array" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
            misplaced[path] = f"{kind}, on no device"
        elif not fits(leaf.sharding, leaf.ndim, target):
            misplaced[path] = leaf.sharding
    refuse(misplaced, target)
    if traced:
        check = _Check(target, tuple(traced), (target,) * len(traced))
        inspects = None if isinstance(target, str) else _inspects()
        ASSERTION.bind(*traced.values(), check=check, inspects=inspects)


class _Check(NamedTuple):
    """`targets` has the target of each leaf, with the axes that `vmap` has added to the leaf."""

    target: Any
    paths: tuple[str, ...]
    targets: tuple[Any, ...]

    def judge(self, leaves: Sequence[Any], shardings: Sequence[Sharding | None]) -> None:
        """Raises for the leaves whose shardings are known, and wrong."""
        rows = zip(self.paths, leaves, shardings, self.targets, strict=True)
        wrong = {path: s for path, x, s, target in rows if s and not fits(s, x.ndim, target)}
        refuse({**wrong}, self.target)

    def give_up(self, transform: str) -> NoReturn:
        raise PlacementError(
            f"`assert_placement` cannot check a device or a sharding under {transform}, which "
            f"hides where `{self.paths[0]}` really is. Call it outside, on the arguments or the "
            "results. A platform, such as 'gpu', can be checked here."
        )


@functools.cache
def _inspects() -> Any:
    """A jaxpr that is never run. JAX tells a lowering rule the devices only if it finds one."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(lambda x: jax.debug.inspect_array_sharding(x, callback=print))(0)


def _is_explicit(aval: Any) -> bool:
    mesh = aval.sharding.mesh
    return not mesh.empty and mesh.are_all_axes_explicit


def _is_in_host_memory(aval: Any) -> bool:
    return aval.memory_space == jax.memory.Space.Host


def _while_tracing(*avals: Any, check: _Check, inspects: object) -> tuple[list[Any], Any]:
    target, kinds = check.target, {False: "in device memory", True: "in host memory"}
    is_sharding = isinstance(target, Sharding)
    if is_sharding or getattr(target, "platform", target) != "cpu":
        wanted = is_sharding and devices.is_offloaded(target)
        pairs = zip(check.paths, map(_is_in_host_memory, avals), strict=True)
        refuse({path: kinds[found] for path, found in pairs if found != wanted}, target)

    def on_targets_devices(aval: Any) -> Sharding | None:
        if not isinstance(target, NamedSharding) or not _is_explicit(aval):
            return None
        is_like = target.mesh.shape_tuple == aval.sharding.mesh.shape_tuple
        return target.update(spec=aval.sharding.spec) if is_like else None

    check.judge(avals, list(map(on_targets_devices, avals)))
    return [], _EFFECTS


def _while_lowering(ctx: Any, *leaves: Any, check: _Check, inspects: object) -> list[Any]:
    module: Any = ctx.module_context
    target = check.target
    if isinstance(target, str):
        platforms = {
            devices.PLATFORM_ALIASES.get(p) or p for p in ctx.platforms or module.platforms
        }
        if others := sorted(platforms - {target}):
            refuse(dict.fromkeys(check.paths, f"in a program for {' and '.join(others)}"), target)
        return []
    if not isinstance(module.axis_context, mlir.ShardingContext):
        check.give_up("`shard_map` or `pmap`")
    if module.lowering_parameters.for_export:  # Its devices are chosen when it is called.
        is_typed = isinstance(target, NamedSharding) and all(
            _is_explicit(a) and a.sharding.mesh.shape_tuple == target.mesh.shape_tuple
            for a in ctx.avals_in
        )
        return [] if is_typed else check.give_up("`jax.export`")
    assigned: Any = module.axis_context.device_assignment
    target = devices.on_stand_ins(target, assigned)
    targets = tuple(devices.on_stand_ins(each, assigned) for each in check.targets)
    check = check._replace(target=target, targets=targets)

    def in_targets_memory(sharding: Sharding) -> Sharding:  # That has been checked already.
        is_host = isinstance(target, Sharding) and devices.is_offloaded(target)
        return sharding.with_memory_kind(str(target.memory_kind)) if is_host else sharding

    def known(aval: Any) -> Sharding | None:
        if _is_explicit(aval):
            like = aval.sharding.mesh
            mesh = Mesh(np.reshape(assigned, like.axis_sizes), like.axis_names)
            return in_targets_memory(NamedSharding(mesh, aval.sharding.spec))
        return in_targets_memory(on_one_device(assigned[0])) if len(assigned) == 1 else None

    shardings = list(map(known, ctx.avals_in))
    if None not in shardings:
        check.judge(ctx.avals_in, shardings)
        return []
    if not isinstance(target, Sharding):
        refuse(dict.fromkeys(check.paths, f"in a program for {len(assigned)} devices"), target)
    # A function that is called twice reports twice.
    found: list[list[Sharding]] = [[] for _ in leaves]

    def report(index: int, sharding: Sharding) -> None:
        # XLA gives an empty array no layout, so only its devices can be wrong.
        is_empty = ctx.avals_in[index].size == 0
        if is_empty and devices.has_devices_of(sharding, target):
            sharding = check.targets[index]
        found[index].append(in_targets_memory(sharding))
        if all(found):  # One error then names them all.
            check.judge(ctx.avals_in, [reports.pop() for reports in found])

    def ask_the_compiler(*arrays: jax.Array) -> list[Any]:
        for index, array in enumerate(arrays):
            jax.debug.inspect_array_sharding(array, callback=functools.partial(report, index))
        return []

    # A program from the cache on disk is not compiled, so this one must be unlike any other.
    module.module.operation.attributes["jbn.placement"] = mlir.ir.StringAttr.get(uuid.uuid4().hex)
    return mlir.lower_fun(ask_the_compiler)(ctx, *leaves)


def _outside_jit(*leaves: Any, check: _Check, inspects: object) -> list[Any]:
    check.judge(leaves, [jax.numpy.asarray(leaf).sharding for leaf in leaves])
    return []


def _batched(leaves: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    """Each example must be on the target, so the mapped axis must not be split."""
    check = params["check"]

    def mapped(target: Any, dim: int | None) -> Any:
        if dim is None or not isinstance(target, Sharding) or target.is_fully_replicated:
            return target
        if not isinstance(target, NamedSharding):
            return check.give_up("`vmap`")
        spec = (*target.spec, *[None] * dim)
        return target.update(spec=PartitionSpec(*spec[:dim], None, *target.spec[dim:]))

    check = check._replace(targets=tuple(map(mapped, check.targets, dims)))
    return ASSERTION.bind(*leaves, **params | {"check": check}), []


def _in_dead_code(*arguments: Any) -> tuple[list[bool], JaxprEqn]:
    """Keeps the equation, and drops its effect if losing the check could not hide a miss.

    The effect keeps an enclosing `jit` whose results are unused from being dropped by a later pass.
    But a program with an effect is slow to dispatch, and JAX does not say which pass is the last.
    """
    eqn = arguments[-1]  # What comes before it depends on JAX's version.
    kept = eqn.replace(effects=frozenset()) if _is_sure_to_hold(eqn.params["check"].target) else eqn
    return [True] * len(eqn.invars), kept


def _is_sure_to_hold(target: Any) -> bool:
    """Whether the program can only run on the target, or else is about to be lowered and checked.

    Outside any trace, a program is either lowered next, or transformed and then run in this
    process. Inside one, it may become part of a program for any platform.
    """
    is_only_platform = {backend.platform for backend in backends().values()} == {target}
    return is_only_platform and not isinstance(lax.iota(np.int32, 1), Tracer)


_EFFECTS = frozenset([jax.debug.DebugEffect()])
ASSERTION = Primitive("jbn_assert_placement")
ASSERTION.multiple_results = True
ASSERTION.def_impl(_outside_jit)
ASSERTION.def_effectful_abstract_eval(_while_tracing)
mlir.register_lowering(ASSERTION, _while_lowering)
ad.primitive_jvps[ASSERTION] = lambda primals, _, **params: (ASSERTION.bind(*primals, **params), [])
batching.primitive_batchers[ASSERTION] = _batched
partial_eval.dce_rules[ASSERTION] = _in_dead_code
