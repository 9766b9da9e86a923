"""Presents a linen model and its variables to `recalibrate` and `diagnose`."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from flax import errors
from flax.core.scope import union_filters
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict
from jax import Array

from jbn._calibration.diagnosis import StoredNorm
from jbn._calibration.runner import Observation, arrays_in
from jbn._layer.pools import ObservingPool, Pool, Tap
from jbn._layer.step import Pooled, Tool, empty_pool
from jbn._selection import foreign, paths
from jbn.linen._pooling import Stats, map_norms, state_in, statistics_by_path
from jbn.linen._scopes.rules import STATS, Binding, NormFacts, Path, Recording, Request, carried
from jbn.linen._scopes.subclass import with_request


class LinenAdapter:
    """Implements `calibration.Adapter` for a linen model, its variables and `apply`'s keywords."""

    def __init__(
        self, model: nn.Module, variables: Mapping[str, Any], tool: Tool, kwargs: dict[str, Any]
    ) -> None:
        _check_no_train_state(model, variables, tool)
        self.model = with_request(model, Request(tool))
        self.given = variables
        plain: Any = nn.meta.unbox(variables) if isinstance(variables, Mapping) else {}
        self.statistics = statistics_by_path({STATS: plain.get(STATS, {})})
        if any(isinstance(stats["mean"], Pool) for stats in self.statistics.values()):
            raise ValueError("These statistics are accumulating already: call `commit` first.")
        self.params: dict[Any, Any] = flatten_dict(plain.get("params", {}))
        self.all_statistics = _statistics_of_any_layer(plain)
        # `diagnose` also reports on statistics that belong to no batch norm.
        usable = self.all_statistics if tool == "diagnose" else self.statistics
        if not usable:
            raise ValueError(
                f"`{tool}` found no running statistics in `variables`: pass all that `model.init` "
                f"returned, with its `batch_stats`. {foreign.ADVICE}"
            )
        self.recording = Recording()
        # A run adds the classes of the other layers.
        self.recording.classes = {path: {nn.BatchNorm} for path in self.statistics}
        known = [*self.params, *self.statistics]
        self.bindings = [
            Binding.of(rule, prefix, at=(), classes=self.recording.classes, known=known)
            for rule, prefix in carried(type(self.model))
            if rule.request.stats
        ]
        self.kwargs: dict[str, Any] = kwargs | {
            "mutable": union_filters(kwargs.get("mutable", False), STATS)
        }

    def is_frozen(self, path: str) -> bool:
        """Tells whether one of the model's rules freezes the statistic at this path."""
        *layer, name = path.split("/")
        return any(binding.selects(tuple(layer), name) for binding in self.bindings)

    def norms(self) -> list[StoredNorm]:
        """Lists the norms that have running statistics or were seen in a run, with their arrays."""
        # Only a run shows a norm's epsilon, and the norms that keep no statistics.
        assumed: dict[Path, NormFacts] = {}
        for path in self.statistics:
            frozen = any(binding.selects(path, "mean", "var") for binding in self.bindings)
            assumed[path] = NormFacts(epsilon=1e-5, frozen=frozen)
        norms = []
        for path, facts in (assumed | self.recording.norms).items():
            stats = self.statistics.get(path, {})
            norms.append(
                StoredNorm(
                    path=paths.join(path),
                    mean=stats.get("mean"),
                    var=stats.get("var"),
                    scale=self.params.get((*path, "scale")),
                    bias=self.params.get((*path, "bias")),
                    count=stats.get("count"),
                    **facts._asdict(),
                )
            )
        return norms

    def variables(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns all the parameters, and all the running statistics, by path."""
        return {paths.join(path): value for path, value in self.params.items()}, self.all_statistics

    def observation(self, tool: Tool, tapped: bool = False) -> Observation:
        """Returns a way to run the model in which each norm pools the moments of its inputs.

        A norm's pool takes the place of its `mean`. With `tapped`, the norm sends its moments to
        the host instead, which works where Flax forbids it to write its variables.
        """
        taps: dict[str, Tap] = {}

        def with_empty_pool(path: Path, stats: Stats) -> Stats:
            """Returns one norm's statistics with an empty pool in place of the mean."""
            if tapped:
                tap = Tap(state_in(stats))
                taps[paths.join(path)] = tap
                return stats | {"mean": tap.pool(stats["mean"], tool)}
            empty = empty_pool(state_in(stats), counts_calls=True)
            pool = ObservingPool(
                running=stats["mean"],
                moments=empty.moments,
                pending=empty.pending,
                calls=empty.calls,
                tool=tool,
            )
            return stats | {"mean": pool}

        def run(
            stats: Stats, variables: Mapping[str, Any], *inputs: object
        ) -> tuple[object, object]:
            """Runs one batch, and returns the new `batch_stats` and, with taps, the output."""
            with self.recording.running():
                results: Any = self.model.apply({**variables, STATS: stats}, *inputs, **self.kwargs)
            output, mutated = results
            # A tap sends its moments only while the output is computed, so `jit` must keep that.
            needed_output = arrays_in(output) if taps else None
            return mutated.get(STATS, stats), needed_output

        def pools(stats: Stats) -> dict[str, Pooled]:
            """Returns what each norm in `batch_stats` has pooled so far, by path."""
            return {
                paths.join(path): norm["mean"].pooled
                for path, norm in statistics_by_path(stats).items()
                if isinstance(norm["mean"], Pool)
            }

        def with_taps(error: Exception) -> Observation | None:
            """Returns an observation with taps if `error` refused a norm's write, or else None.

            A scan that broadcasts the statistics shows that only when a norm writes them.
            """
            is_locked = not isinstance(error, ValueError) or "data dependency" in str(error)
            if is_locked and not tapped:
                return self.observation(tool, tapped=True)
            return None

        return Observation(
            carried=map_norms(with_empty_pool, self.given.get(STATS, {})),
            fixed=self.given,
            run=run,
            pools=pools,
            taps=taps,
            locked=(errors.ModifyScopeVariableError, ValueError),
            with_taps=with_taps,
        )


def _statistics_of_any_layer(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all of `batch_stats`, and the mean-variance pairs of other collections, by path."""
    statistics = {}
    for collection, tree in variables.items():
        if collection == "params" or not isinstance(tree, Mapping):
            continue
        flat = {paths.join(path): value for path, value in flatten_dict(tree).items()}
        kept = flat if collection == STATS else foreign.named_as_statistics(flat)
        statistics |= {path: flat[path] for path in sorted(kept)}
    return statistics


def _check_no_train_state(model: object, variables: object, tool: Tool) -> None:
    """Raises, and says what to pass, if a train state stands for the model or its variables."""
    for given in (model, variables):
        if isinstance(given, TrainState):
            arguments = "model, {'params': state.params, 'batch_stats': state.batch_stats}"
            if hasattr(given, "model") and hasattr(given, "variables"):
                arguments = "state.model, state.variables"
            raise TypeError(
                f"`{tool}` takes a model and its variables, and got a `TrainState`. Pass "
                f"`{arguments}` in their place."
            )
