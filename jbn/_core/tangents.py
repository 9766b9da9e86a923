"""Forward mode, for functions whose reverse mode is a `custom_vjp` rule.

JAX refuses forward mode on a `custom_vjp`. So each rule is wrapped in a `custom_jvp`, whose tangent
is one linear equation: its value is the `jvp` of the plain formula, and its transpose is the rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Arrays = Sequence[Array]
_Dims = Sequence[int | None]

_TANGENT = Primitive("jbn_tangent")
_TANGENT.multiple_results = True


def moves(tangent: object) -> bool:
    """Whether a tangent is more than a symbolic zero."""
    return not isinstance(tangent, SymbolicZero | ad.Zero | None)


def jvp_of_moving(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, with the inputs whose tangents are symbolic zeros held constant."""
    leaves, tree = jax.tree.flatten(tuple(primals))
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tuple(tangents))) if moves(t)}

    def call(chosen: dict[int, Any]) -> Any:
        return function(*tree.unflatten(chosen.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(call, ({i: leaves[i] for i in moving},), (moving,))


def with_rule(
    function: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *,
    has_wide: bool = False,
) -> Callable[..., Any]:
    """`function(static, *arrays)`, with this `custom_vjp` rule and with forward mode.

    With `has_wide`, the last array is the first one widened, and has its derivative (see `rules`).
    """
    rule = jax.custom_vjp(function, nondiff_argnums=(0,))
    rule.defvjp(forward, backward)
    wrapped = jax.custom_jvp(lambda static, *arrays: rule(static, *arrays), nondiff_argnums=(0,))

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(static: object, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(primals)
        given = tree.flatten_up_to(tangents)
        moving = [i for i, tangent in enumerate(given) if moves(tangent) and (i or not has_wide)]

        def placed(values: _Arrays, among: Sequence[Any]) -> list[Any]:
            chosen = dict(zip(moving, values, strict=True))
            return [chosen.get(i, leaf) for i, leaf in enumerate(among)]

        result, pullback = jax.vjp(
            lambda *values: rule(static, *tree.unflatten(placed(values, leaves))),
            *(leaves[i] for i in moving),
        )
        results, result_tree = jax.tree.flatten(result)
        # The wide copy is made again where it is needed, so that reverse mode never keeps it.
        wide, kept = leaves[-1].dtype, leaves[:-1] if has_wide else leaves
        known, known_tree = jax.tree.flatten((kept, pullback))

        def plain_at(known: _Arrays) -> tuple[Callable[..., list[Array]], list[Array]]:
            point = known_tree.unflatten(known)[0]
            point = [*point, point[0].astype(wide)] if has_wide else point

            def plain(*values: Array) -> list[Array]:
                first, *rest = placed(values, point)
                arrays = tree.unflatten([rest[-1] if has_wide else first, *rest])
                return jax.tree.leaves(function(static, *arrays))

            return plain, [point[i] for i in moving]

        def push(known: _Arrays, linear: _Arrays) -> list[Array]:
            return jax.jvp(*plain_at(known), list(linear))[1]

        def like_pushed(known: _Arrays, linear: _Arrays) -> list[Array]:
            return plain_at(known)[0](*linear)

        def pull(known: _Arrays, cotangents: _Arrays) -> list[Array]:
            return list(known_tree.unflatten(known)[1](result_tree.unflatten(cotangents)))

        types = tuple(jax.typeof(leaf).to_tangent_aval() for leaf in results)
        linear = _Linear(
            push=push, pull=pull, like_pushed=like_pushed, known=len(known), types=types
        )
        pushed = _TANGENT.bind(*known, *(given[i] for i in moving), linear=linear)
        return result, result_tree.unflatten(pushed)

    return wrapped


class _Linear(NamedTuple):
    """Holds a linear map and its transpose. Both read the first `known` operands as constants.

    `like_pushed` gives results of the types that `push` gives. Reverse mode must not trace `push`,
    which fails if the function holds a `custom_vjp` of the user's.
    """

    push: Callable[[_Arrays, _Arrays], list[Array]]
    pull: Callable[[_Arrays, _Arrays], list[Array]]
    like_pushed: Callable[[_Arrays, _Arrays], list[Array]]
    known: int
    types: tuple[Any, ...]

    def __repr__(self) -> str:
        return "rule"


def _value(*operands: Array, linear: _Linear) -> list[Array]:
    return linear.push(operands[: linear.known], operands[linear.known :])


def _transposed(cotangents: _Arrays, *operands: Array, linear: _Linear) -> list[Array | None]:
    known, tangents = operands[: linear.known], operands[linear.known :]
    pulled = linear.pull(known, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    wanted = map(ad.is_undefined_primal, tangents)
    return [None] * len(known) + [c if w else None for c, w in zip(pulled, wanted, strict=True)]


def _batched(axis: Any, operands: _Arrays, dims: _Dims, linear: _Linear) -> tuple[_Arrays, _Dims]:
    """The equation is bound again, so that `grad(vmap(f))` still reaches the rule."""
    if all(dim is None for dim in dims):
        return _TANGENT.bind(*operands, linear=linear), [None] * len(linear.types)
    of_known, of_tangents = list(dims[: linear.known]), list(dims[linear.known :])

    def for_each(function: Callable[..., Any], known: _Arrays, tangents: _Arrays) -> list[Array]:
        return jax.vmap(function, (of_known, of_tangents))(list(known), list(tangents))

    def pull(known: _Arrays, cotangents: _Arrays) -> list[Array]:
        pulled = jax.vmap(linear.pull, (of_known, 0))(list(known), list(cotangents))
        pairs = zip(pulled, of_tangents, strict=True)
        return [c.sum(0) if dim is None else jnp.moveaxis(c, 0, dim) for c, dim in pairs]

    push, like_pushed = (functools.partial(for_each, f) for f in (linear.push, linear.like_pushed))
    results = jax.make_jaxpr(like_pushed)(operands[: linear.known], operands[linear.known :])
    types = tuple(aval.to_tangent_aval() for aval in results.out_avals)
    mapped = linear._replace(push=push, pull=pull, like_pushed=like_pushed, types=types)
    return _TANGENT.bind(*operands, linear=mapped), [0] * len(types)


_TANGENT.def_impl(_value)
_TANGENT.def_abstract_eval(lambda *_, linear: linear.types)
mlir.register_lowering(_TANGENT, mlir.lower_fun(_value))
ad.primitive_transposes[_TANGENT] = _transposed
ad.primitive_jvps[_TANGENT] = lambda primals, tangents, linear: jvp_of_moving(
    functools.partial(_value, linear=linear), primals, tangents
)
batching.fancy_primitive_batchers[_TANGENT] = _batched
