"""`recalibrate` and `diagnose`, which run a model to see what reaches each norm."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core.scope import union_filters
from jax.core import Tracer

import jbn
from jbn._extras import require
from jbn._weights import paths
from jbn._weights.diagnosis import Layer, diagnose_layers
from jbn._weights.diagnosis_report import Diagnosis
from jbn.linen import _pooling, _rules
from jbn.linen._pooling import Stats
from jbn.linen._rules import STATS, NormFacts, Path, Request
from jbn.linen._subclass import carried, with_request

_Variables = TypeVar("_Variables", bound=Mapping[str, Any])


def recalibrate(
    model: nn.Module,
    variables: _Variables,
    batches: Iterable[Any],
    *,
    call: Callable[..., Any] | None = None,
    progress: bool = False,
    **apply_kwargs: Any,
) -> _Variables:
    """Returns `variables` with running statistics measured afresh on `batches`.

    The batches run with batch statistics and no dropout, whatever the model's flags say, and each
    norm's inputs are pooled by count. Frozen norms keep their statistics. Memory does not grow with
    the number of batches. Use batches as large as those of training: small ones bias the result.

    Args:
        model: Any linen module. Its norms may be Flax's or jbn's.
        variables: All of its variables. They do not change.
        batches: Any iterable, which is read once.
        call: `call(model, batch)` runs one batch, on the model bound to its variables. It is used
            as given, so wrap it in `nn.jit` for speed. The default is `model(batch)`, jitted.
        progress: Show a progress bar, which needs tqdm.
        **apply_kwargs: For `model.apply`, such as `train=False`, `method` or `rngs`. Those that
            `apply` does not take itself go on to the model, or to `call`.

    Raises:
        ValueError: `batches` is empty, or it reached no norm that can be updated.
    """
    if call is not None:
        if "method" in apply_kwargs:
            raise TypeError("`call` and `method` both say how to run a batch: pass one of them.")
        apply_kwargs["method"] = call
    survey = _Survey(model, variables, "recalibrate", apply_kwargs)
    if _is_one_batch(batches, variables):
        raise TypeError(
            "`batches` looks like one batch: expected an iterable of batches. Pass `[batch]` for "
            "one, or `iter(array)` for a stack of them."
        )
    if progress:
        batches = require("tqdm.auto", "A progress bar").tqdm(batches, "recalibrate", unit="batch")

    run = jax.jit(survey.run) if call is None else survey.run
    stats, count = survey.empty_pools, 0
    for batch in batches:
        # Waiting for the last step keeps a fast source from queueing batches on the device.
        stats = run(variables, jax.block_until_ready(stats), batch)
        count += 1
    if not count:
        raise ValueError("`batches` is empty. A generator can be read only once: make a new one.")

    pending = {path: norm["mean"].pending for path, norm in _norms(stats).items()}
    reached = {p for p, norm in _norms(stats).items() if (norm["mean"].moments.count >= 2).any()}
    if not reached:
        raise ValueError(
            "`recalibrate` has nothing to do: every norm is frozen, has `update_stats=False`, or "
            "got fewer than two finite values per channel."
        )
    return _pooling.map_norms(
        lambda path, old: _replaced(old, pending[path], count) if path in reached else old,
        variables,
    )


def _is_one_batch(batches: Any, variables: Mapping[str, Any]) -> bool:
    """Dense and Conv accept single examples, so iterating over one batch would raise no error."""
    if not isinstance(batches, jax.Array | np.ndarray):
        return isinstance(batches, Mapping)
    params = _rules.flatten(nn.meta.unbox(variables.get("params", {})))
    # A batch has the rank of the kernel that reads it.
    ranks = {np.ndim(value) for path, value in params.items() if path[-1] == "kernel"}
    return batches.ndim in {2, *ranks}


def _replaced(stats: Stats, measured: "jbn.State", batches: int) -> Stats:
    """Returns one norm's statistics with the measured ones in each channel that has them."""
    new = dict(stats)
    for name, value in measured._replace(count=measured.count * batches)._asdict().items():
        if name in stats:
            old = nn.meta.unbox(stats[name])
            value = jnp.where(measured.count > 0, value, old)
            value = jax.device_put(value, old.sharding) if _is_committed(old) else value
            new[name] = nn.meta.replace_boxed(stats[name], value)
    return new


def diagnose(
    model: nn.Module, variables: Mapping[str, Any], *args: Any, **apply_kwargs: Any
) -> Diagnosis:
    """Checks each norm's variables, and compares its running statistics with those of a batch.

    The batch runs without dropout. Norms that are not frozen use its statistics, so that one bad
    layer does not make those after it look stale. Nothing changes.

    Args:
        model: Any linen module. Its norms may be Flax's or jbn's.
        variables: All of its variables.
        *args: The model's inputs. Without any, the model is not run and nothing is found `stale`.
        **apply_kwargs: For `model.apply`, such as `train=False` or `method`.

    Returns:
        A table with one row per norm, and its `problems`.

    Raises:
        ValueError: There are no running statistics in `variables`.
    """
    survey = _Survey(model, variables, "diagnose", apply_kwargs)
    seen: dict[Path, Stats] = {}
    if args or apply_kwargs:
        inputs = variables, survey.empty_pools
        seen = _norms(survey.run(*_runnable(inputs, args), *args))

    plain = nn.meta.unbox(variables)
    params, norms = _rules.flatten(plain.get("params", {})), _norms({STATS: plain[STATS]})
    # In the order of the run; then the rest, with `Block_2` before `Block_10`.
    facts = dict(survey.layers)
    for path in sorted(norms, key=lambda path: [(len(part), part) for part in path]):
        facts.setdefault(path, NormFacts(1e-5, _is_frozen(model, path)))

    layers = []
    for path, norm in facts.items():
        if norm is not None:
            stats = norms.get(path, {})
            layers.append(
                Layer(
                    paths.join(path),
                    stats.get("mean"),
                    stats.get("var"),
                    scale=params.get((*path, "scale")),
                    bias=params.get((*path, "bias")),
                    count=stats.get("count"),
                    epsilon=norm.epsilon,
                    frozen=norm.frozen,
                    batch=seen[path]["mean"].moments if path in seen else None,
                )
            )
    return diagnose_layers(layers, jax.tree.leaves(plain))


def _is_frozen(model: nn.Module, path: Path) -> bool:
    anchors = [_rules.Anchor(rule, prefix, ()) for rule, prefix in carried(type(model))]
    return any(a.rule.request.stats and a.selects(path, "mean", "var") for a in anchors)


class _Survey:
    """A model whose norms pool their inputs."""

    def __init__(
        self, model: nn.Module, variables: Any, tool: Any, apply_kwargs: dict[str, Any]
    ) -> None:
        self.model = with_request(model, Request(tool), shared=False)
        self.layers = carried(type(self.model))[-1][0].layers
        if not isinstance(variables, Mapping) or not _norms({STATS: variables.get(STATS, {})}):
            raise ValueError(
                f"`{tool}` found no running statistics in `variables`: pass all that `model.init` "
                "returned, with its `batch_stats`, for a model that has batch norms."
            )
        self.empty_pools = _pooling.accumulate(variables[STATS])
        mutable = union_filters(apply_kwargs.get("mutable", False), STATS)
        self.kwargs: dict[str, Any] = apply_kwargs | {"mutable": mutable}

    def run(self, variables: Mapping[str, Any], stats: Any, *args: Any) -> Any:
        """Returns `stats` with one more batch pooled."""
        return self.model.apply({**variables, STATS: stats}, *args, **self.kwargs)[1][STATS]


def _norms(tree: Any) -> dict[Path, Stats]:
    found: dict[Path, Stats] = {}
    _pooling.map_norms(found.setdefault, tree)
    return found


def _is_committed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed


def _runnable(variables: Any, args: Any) -> Any:
    """Misplaced variables are a finding, so they must not stop the run."""
    leaves = filter(_is_committed, jax.tree.leaves((variables, args)))
    places = {frozenset(leaf.devices()) for leaf in leaves}
    return jax.device_get(variables) if len(places) > 1 else variables
