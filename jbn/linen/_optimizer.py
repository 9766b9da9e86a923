"""Keeping an optimizer away from frozen parameters."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from jbn._tools import paths
from jbn._tools.leaves import key_names
from jbn.linen._scopes import rules
from jbn.linen._scopes.intercept import held_modules
from jbn.linen._scopes.rules import Anchor
from jbn.linen._scopes.sightings import Path
from jbn.linen._scopes.subclass import layers_seen

# The names that linen gives compact layers of its own that have only a scale and a bias.
_NAMED_BY_LINEN = re.compile(r"\w*(Batch|Layer|RMS|Group|Instance|Weight)Norm_\d+")


def skip_frozen(
    tx: optax.GradientTransformation,
    model: nn.Module,
    *,
    variables: Mapping[str, Any] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns `tx` for the parameters that train, and no change for those frozen in `model`.

    Frozen parameters get no optimizer state and no weight decay, and have no say in clipping. Wrap
    the whole chain, not one link of it.

    Args:
        tx: Any optax transformation.
        model: The result of `freeze`, or a model that holds one as a field or makes one in `setup`.
        variables: The model's variables. Only `freeze(params="norms")` can need them, to tell a
            batch norm from a layer norm before the model has run; an error says when.

    Raises:
        ValueError: The model has no frozen parameters.
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update") and isinstance(model, nn.Module)):
        raise TypeError(
            "`skip_frozen` takes an optax transformation, then a linen model; got "
            f"{type(tx).__name__} and {type(model).__name__}."
        )
    frozen = _FrozenParams(model, variables)
    masked = optax.masked(optax.with_extra_args_support(tx), frozen.trainable)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        trainable = frozen.trainable(updates)
        if frozen.unconfirmed:
            warnings.warn(
                f"`skip_frozen` takes {paths.join(min(frozen.unconfirmed))!r} for a batch norm "
                "from its parameters alone, and has not seen its model run. A layer norm would be "
                "frozen by mistake: call `skip_frozen(tx, model, variables=variables)` to be sure.",
                stacklevel=2,
            )
        updates, state = masked.update(updates, state, params, **extra)
        return jax.tree.map(
            lambda trains, u: u if trains else _nothing(u), trainable, updates
        ), state

    return optax.GradientTransformationExtraArgs(masked.init, update)


def _nothing(update: optax.Updates) -> optax.Updates:
    # Adding +0.0 would turn a parameter of -0.0 into +0.0.
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, -0.0), update)


class _FrozenParams:
    """Reads off a tree of parameters which of them a model's rules freeze."""

    def __init__(self, model: nn.Module, variables: Mapping[str, Any] | None) -> None:
        self.anchors: dict[Anchor, nn.Module] = {}  # each with the module that it starts at
        self.unconfirmed: set[Path] = set()
        self.is_norm: dict[Path, bool] = {}
        self.guessed: dict[Path, bool] = {}
        stats = flatten_dict((variables or {}).get(rules.STATS, {}))
        self.tracked = None if variables is None else {path[:-1] for path in stats}

        def survey() -> None:
            self._visit(model.bind({}, rngs={"params": jax.random.key(0)}, mutable=True))

        jax.eval_shape(survey)
        if not self.anchors:
            raise ValueError(
                "`skip_frozen` found no frozen parameters in `model`: pass the model that "
                "`jbn.linen.freeze` returned, with `params` set. If a compact method calls "
                "`freeze` on a child, freeze the outer model instead."
            )

    def _visit(self, module: nn.Module) -> None:
        dir(module)  # runs `setup`
        self.is_norm[module.path] = isinstance(module, nn.BatchNorm)
        for anchor in rules.anchors_at(module):
            if anchor.rule.request.params:
                self.anchors.setdefault(anchor, module)
        for child in held_modules(module):
            self._visit(child)

    def trainable(self, tree: optax.Params) -> optax.Params:
        """Returns `tree`, which is parameters or all variables, with a bool for each variable."""
        leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=nn.meta.is_axis_metadata)
        found = [tuple(key_names(path)) for path, _ in leaves]
        if isinstance(tree, Mapping) and "params" in tree:
            found = [path[1:] if path[0] == "params" else () for path in found]
        others = {path[:-1] for path in found if path and path[-1] not in ("scale", "bias")}
        mask = [not (path and self._is_frozen(path, others)) for path in found]
        if all(mask):
            for anchor in self.anchors:
                names = [paths.join(anchor.locate(path)) for path in found]
                paths.select(names, anchor.rule.request.where, anchor.rule.request.exclude)
            raise ValueError("`skip_frozen` has nothing to do: none of these parameters is frozen.")
        return structure.unflatten(mask)

    def _is_frozen(self, path: Path, others: set[Path]) -> bool:
        layer, name = path[:-1], path[-1]
        return any(
            anchor.rule.request.params is True
            or (name in ("scale", "bias") and self._is_norm(anchor, layer, layer not in others))
            for anchor in self.anchors
            if layer[: len(anchor.at)] == anchor.at and anchor.selects(layer, name)
        )

    def _is_norm(self, anchor: Anchor, layer: Path, looks_like_one: bool) -> bool:
        """A compact layer's type shows only in a run, which need not come before `tx.init`."""
        if layer in self.is_norm:
            return self.is_norm[layer]
        self.unconfirmed.discard(layer)
        seen, name = layers_seen(self.anchors[anchor], anchor.rule), anchor.locate(layer)
        if name in seen:
            answer = seen[name] is not None
        elif self.tracked is not None:
            answer = layer in self.tracked and looks_like_one
        elif named := _NAMED_BY_LINEN.fullmatch(layer[-1]):
            answer = looks_like_one and named[1] == "Batch"
        elif answer := looks_like_one:
            self.unconfirmed.add(layer)
        # Gradients come from a run, so the first update checks what `init` assumed.
        if self.guessed.setdefault(layer, answer) != answer:
            raise ValueError(
                f"From its parameters alone, `skip_frozen` took {paths.join(layer)!r} for "
                f"{'another kind of layer' if answer else 'a batch norm'}. Call "
                "`skip_frozen(tx, model, variables=variables)`, or run this model object once "
                "before `tx.init`."
            )
        return answer
