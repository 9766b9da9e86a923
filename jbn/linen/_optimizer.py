"""Keeping an optimizer away from frozen parameters."""

import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jbn._weights import paths
from jbn.linen import _rules
from jbn.linen._intercept import held_modules
from jbn.linen._rules import Anchor, Path

# The names that linen gives compact layers of its own that also have only a scale and a bias.
_OTHER_NORMS = re.compile(r"\w*(Layer|RMS|Group|Instance|Weight)Norm_\d+")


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

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        trainable = frozen.trainable(updates)
        updates, state = masked.update(updates, state, params, **extra)
        return jax.tree.map(
            lambda trains, u: u if trains else _nothing(u), trainable, updates
        ), state

    return optax.GradientTransformationExtraArgs(masked.init, update)


def _nothing(update: Any) -> Any:
    # Adding +0.0 would turn a parameter of -0.0 into +0.0.
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, -0.0), update)


class _FrozenParams:
    """Reads off a tree of parameters which of them a model's rules freeze."""

    def __init__(self, model: nn.Module, variables: Mapping[str, Any] | None) -> None:
        self.anchors: list[Anchor] = []
        self.is_norm: dict[Path, bool] = {}
        self.guessed: dict[Path, bool] = {}
        stats = _rules.flatten((variables or {}).get(_rules.STATS, {}))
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
        for anchor in _rules.anchors(module.scope):
            if anchor.rule.request.params and anchor not in self.anchors:
                self.anchors.append(anchor)
        for child in held_modules(module):
            self._visit(child)

    def trainable(self, tree: Any) -> Any:
        """Returns `tree`, which is parameters or all variables, with a bool for each variable."""
        leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=nn.meta.is_axis_metadata)
        found = [tuple(jax.tree_util.keystr((key,), simple=True) for key in p) for p, _ in leaves]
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
        seen, name = anchor.rule.layers, anchor.locate(layer)
        if name in seen:
            answer = seen[name] is not None
        elif self.tracked is not None:
            answer = layer in self.tracked and looks_like_one
        else:
            answer = looks_like_one and not _OTHER_NORMS.fullmatch(layer[-1])
        # Gradients come from a run, so the first update checks what `init` assumed.
        if self.guessed.setdefault(layer, answer) != answer:
            raise ValueError(
                f"From its parameters alone, `skip_frozen` took {paths.join(layer)!r} for "
                f"{'another kind of layer' if answer else 'a batch norm'}. Call "
                "`skip_frozen(tx, model, variables=variables)`, or run the frozen model once "
                "before `tx.init`."
            )
        return answer
