"""The equation that stands for a whole norm while `fuse` traces, and only then.

`fuse` replaces every one. The rules here serve the transforms inside the traced function.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching

from jbn._core import meshes
from jbn._core.norm import Inputs, Outputs, Plan, normalize
from jbn._core.tangents import jvp_of_moving
from jbn._jaxpr.equations import stand_in, tracing, types_and_effects

_LEFT = "jbn norm, left because "


def norm(plan: Plan, inputs: Inputs) -> Outputs:
    """`normalize`, or under `fuse` the equation that stands for it."""
    if tracing.value is None:
        return normalize(plan, inputs)
    return _bind(plan, inputs, tracing.value)


def reason_left(eqn: JaxprEqn) -> str | None:
    """Why a transform had to spell out the norm whose output this equation names, if it did."""
    name = eqn.params["name"] if eqn.primitive.name == "name" else ""
    return name.removeprefix(_LEFT) if name.startswith(_LEFT) else None


def _bind(plan: Plan, inputs: Inputs, input_statistics: bool) -> Outputs:
    leaves, tree = jax.tree.flatten(inputs)
    y, *statistics = NORM.bind(*leaves, plan=plan, tree=tree, input_statistics=input_statistics)
    return Outputs(y, statistics)


def _plain(*leaves: Array, plan: Plan, tree: Any, **_: object) -> list[Array]:
    return jax.tree.leaves(normalize(plan, jax.tree.unflatten(tree, leaves)))


def _spelled_out(reason: str, *leaves: Array, **params: Any) -> list[Array]:
    y, *statistics = _plain(*leaves, **params)
    return [checkpoint_name(y, _LEFT + reason), *statistics]


def _types(*types: Any, **params: Any) -> tuple[Any, Any]:
    output = params["plan"].output
    if output.fixed and all(aval.sharding.mesh.empty for aval in types):  # This saves a trace.
        return [types[0].update(dtype=output.dtype, weak_type=False)], set()
    return types_and_effects(_plain, *types, **params)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    reason = "it is differentiated inside `fuse`: put `fuse` inside `grad`"
    call = functools.partial(_spelled_out, reason, **params)
    results, moved = jvp_of_moving(call, primals, tangents)
    return results, [
        ad.Zero(jax.typeof(r).to_tangent_aval()) if t.dtype == jax.dtypes.float0 else t
        for r, t in zip(results, moved, strict=True)
    ]


def _batched(
    axis: Any, leaves: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    """A mapped norm is a norm with one more axis, of examples or else of features."""
    plan, tree = params["plan"], params["tree"]
    peers = plan.formula.peers
    pooled = peers is not None and axis.name in peers.names
    if not pooled and all(dim is None for dim in dims):
        results = NORM.bind(*leaves, **params)
        return results, [None] * len(results)
    given, at = jax.tree.unflatten(tree, leaves), jax.tree.unflatten(tree, dims)
    shared = not jax.tree.leaves(at.vectors.per_channel)
    grouped = pooled and peers is not None and peers.group_of is not None
    has_mapped_setting = bool(jax.tree.leaves(at.vectors.settings))
    unusual = has_mapped_setting or plan.ghost_size or grouped or plan.formula.is_conditional
    same_batch = at.x is None and not plan.output.fixed
    if unusual or same_batch or (pooled and not shared):
        return _mapped(axis, leaves, dims, pooled, grouped, params)

    def in_front(value: Any, dim: int | None, size: Any = axis.size) -> Any:
        if value is None:
            return None
        if dim is not None:
            return jnp.moveaxis(value, dim, 0)
        return jnp.broadcast_to(value, (size, *value.shape))

    x = in_front(given.x, at.x)
    inputs = given._replace(
        x=x, residual=in_front(given.residual, at.residual), mask=in_front(given.mask, at.mask, 1)
    )
    features = tuple(feature + 1 for feature in plan.features)
    are_examples = pooled or (plan.output.fixed and shared)
    if not are_examples:
        features = (0, *features)
        vectors = given.vectors
        scale, bias, state = jax.tree.map(in_front, vectors.per_channel, at.vectors.per_channel)
        inputs = inputs._replace(vectors=vectors._replace(scale=scale, bias=bias, state=state))
    if peers and pooled:
        names = tuple(name for name in peers.names if name != axis.name)
        peers = peers._replace(names=names, size=peers.size // axis.size) if names else None
    layout = meshes.layout_of(x, tuple(a for a in range(x.ndim) if a not in features))
    plan = plan._replace(
        output=plan.output._replace(layout=layout),
        features=features,
        formula=plan.formula._replace(peers=peers),
    )
    results = jax.tree.leaves(_bind(plan, inputs, params["input_statistics"]))
    return results, [0, *[None if are_examples else 0] * (len(results) - 1)]


def _mapped(
    axis: Any,
    leaves: Sequence[Array],
    dims: Sequence[int | None],
    pooled: bool,
    grouped: bool,
    params: dict[str, Any],
) -> tuple[Sequence[Array], list[int | None]]:
    """`vmap` of the plain norm. Results that all members share stay unmapped, as they would."""
    plan, at = params["plan"], jax.tree.unflatten(params["tree"], dims)

    def dim(*causes: object) -> int | None:
        return 0 if grouped or jax.tree.leaves(causes) else None

    batch = None if pooled else (at.x, at.mask)
    out = [dim(at)]
    if plan.formula.updates:
        out += [dim(batch, at.vectors.state, at.vectors.weights)] * 3
    if plan.formula.reports:
        out += [dim(batch)] * 3
    reason = "`vmap` maps it with ghost batches or groups, or over more than its input"
    call = functools.partial(_spelled_out, reason, **params)
    return jax.vmap(call, tuple(dims), out, axis.name, axis.size)(*leaves), out


NORM = stand_in("jbn_norm", _plain)
NORM.def_effectful_abstract_eval(_types)
ad.primitive_jvps[NORM] = _jvp
batching.fancy_primitive_batchers[NORM] = _batched
