"""Keeping an optimizer away from frozen parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jbn._selection.leaves import key_names
from jbn.linen._frozen_variables import CALL, FrozenVariables
from jbn.linen._scopes.rules import Path

# Adding +0.0 would turn a parameter of -0.0 into +0.0.
_NOTHING = -0.0


class SkipsFrozen(optax.GradientTransformationExtraArgs):
    """This class marks a transformation whose frozen parameters are fixed for good."""


def skip_frozen(
    tx: optax.GradientTransformation,
    model: nn.Module,
    *,
    variables: Mapping[str, Any] | None = None,
    call: Callable[[nn.Module], object] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns `tx` for the parameters that train, and no change for those frozen in `model`.

    Frozen parameters get no weight decay and have no say in clipping. They get no optimizer state
    either, unless `tx` has a line search. Wrap the whole chain, not one link of it.

    `TrainState` does this for you, and keeps the optimizer right when the freezing changes.

    If you froze by plain paths, with no wildcard and no `exclude`, and optimize the model's own
    `params` or variables, it needs nothing more. Anything else needs `variables` or `call`.

    Args:
        tx: Any optax transformation.
        model: The result of `freeze`, or a model that holds or makes one.
        variables: The model's variables. They show where its parameters are in a larger tree, and
            which layers are batch norms: those with running statistics.
        call: Any call of the model, such as `lambda model: model.init(key, x)`. It is traced once.
            That shows all that `variables` does, the type of every layer, and the children that a
            compact method freezes.

    Raises:
        ValueError: The model has no frozen parameters, or it cannot be told which they are.
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update") and isinstance(model, nn.Module)):
        raise TypeError(
            "`skip_frozen` takes an optax transformation, then a linen model; got "
            f"{type(tx).__name__} and {type(model).__name__}."
        )
    frozen = FrozenVariables(model, variables, call, takes_call="`skip_frozen`")
    if not frozen.has_parameters:
        raise ValueError(
            "`skip_frozen` found no frozen parameters in `model`: pass the model that "
            "`jbn.linen.freeze` returned, with `params` set. If a compact method calls "
            f"`freeze` on a child, pass {CALL}."
        )
    return skipping(tx, frozen.among, frozen.check_sees_all)


def skipping(
    tx: Any, among: Callable[[list[Path]], list[bool]], check: Callable[[], None] = lambda: None
) -> optax.GradientTransformationExtraArgs:
    """Returns `tx` without the leaves that `among` marks. Each use of it calls `check` first."""
    inner = optax.with_extra_args_support(tx)

    @functools.cache
    def mask_for(structure: Any) -> _Mask:
        tree = structure.unflatten([0] * structure.num_leaves)
        leaves, boxes = jax.tree.flatten_with_path(tree, is_leaf=nn.meta.is_axis_metadata)
        found = among([tuple(key_names(path)) for path, _ in leaves])
        return _Mask(structure, boxes.unflatten(found))

    def init(params: optax.Params) -> optax.OptState:
        check()
        own = params.fast if isinstance(params, optax.LookaheadParams) else params
        part = mask_for(jax.tree.structure(own)).hide(params)
        is_whole = _keeps_a_gradient(jax.eval_shape(inner.init, part))
        return optax.MaskedState(inner.init(params if is_whole else part))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        check()
        mask = mask_for(jax.tree.structure(updates))
        is_whole = _keeps_a_gradient(state)
        for_tx = mask.zero if is_whole else mask.hide

        def on_whole_trees(function: Callable[..., Any]) -> Callable[..., Any]:
            """A line search or a second pass calls the user's function with its own parameters."""
            return functools.wraps(function)(
                lambda *args, **kwargs: for_tx(function(*mask.fill(args, params), **kwargs))
            )

        extra = {k: on_whole_trees(v) if callable(v) else for_tx(v) for k, v in extra.items()}
        given, part = for_tx(updates), params if is_whole else mask.hide(params)
        new, state = inner.update(given, state.inner_state, part, **extra)
        # Per-example gradients have an axis that their updates lack.
        axes = _rank(given) - _rank(new)
        nothing = jax.tree.map(
            lambda g: jnp.full_like(g, _NOTHING, shape=jnp.shape(g)[axes:]), updates
        )
        return mask.fill(new, nothing), optax.MaskedState(state)

    return SkipsFrozen(init, update)


def _keeps_a_gradient(state: optax.OptState) -> bool:
    """`optax.value_and_grad_from_state` reads a line search's gradient, which must be whole."""
    return any(
        isinstance(key, jax.tree_util.GetAttrKey) and key.name == "grad"
        for path, _ in jax.tree.leaves_with_path(state)
        for key in path
    )


def _rank(tree: object) -> int:
    return max(map(jnp.ndim, jax.tree.leaves(tree)), default=0)


class _Mask:
    """Replaces the frozen leaves of each tree like the parameters, wherever in a value it is."""

    def __init__(self, structure: Any, frozen: Any) -> None:
        self._frozen = frozen
        self._kinds = (structure,)
        hidden = self.hide(structure.unflatten([0] * structure.num_leaves))
        self._kinds = structure, jax.tree.structure(hidden)

    def _replace(self, value: Any, new: Callable[..., Any], *others: Any) -> Any:
        def fits(node: object) -> bool:
            return jax.tree.structure(node) in self._kinds

        def choose(is_frozen: bool, leaf: Any, *rest: Any) -> Any:
            return new(leaf, *rest) if is_frozen else leaf

        def replace(node: Any) -> Any:
            return jax.tree.map(choose, self._frozen, node, *others) if fits(node) else node

        return jax.tree.map(replace, value, is_leaf=fits)

    def hide(self, value: Any) -> Any:
        return self._replace(value, lambda _: optax.MaskedNode())

    def zero(self, value: Any) -> Any:
        return self._replace(value, functools.partial(jax.tree.map, jnp.zeros_like))

    def fill(self, value: Any, source: Any) -> Any:
        return self._replace(value, lambda _, leaf: leaf, source)
