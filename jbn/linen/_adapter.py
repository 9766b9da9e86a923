"""A linen model and its variables as the tools see them."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.core.scope import union_filters
from flax.traverse_util import flatten_dict
from jax import Array

from jbn._tools import paths
from jbn._tools.diagnosis import Layer
from jbn._tools.step import Pooled, Tool
from jbn._tools.survey import Survey
from jbn.linen._pooling import Stats, accumulate, statistics_by_path
from jbn.linen._scopes.rules import STATS, Anchor, Request
from jbn.linen._scopes.sightings import NormFacts, Path
from jbn.linen._scopes.subclass import carried, layers_seen, with_request


class LinenAdapter:
    """A model, variables that have running statistics, and the keywords for `apply`."""

    def __init__(
        self, model: nn.Module, variables: Mapping[str, Any], tool: Tool, kwargs: dict[str, Any]
    ) -> None:
        self.model, self.variables = with_request(model, Request(tool)), variables
        plain: Any = nn.meta.unbox(variables) if isinstance(variables, Mapping) else {}
        self.statistics = statistics_by_path({STATS: plain.get(STATS, {})})
        if not self.statistics:
            raise ValueError(
                f"`{tool}` found no running statistics in `variables`: pass all that `model.init` "
                "returned, with its `batch_stats`, for a model that has batch norms."
            )
        self.empty_pools = accumulate(variables[STATS])
        self.params: dict[Any, Any] = flatten_dict(plain.get("params", {}))
        self.kwargs: dict[str, Any] = kwargs | {
            "mutable": union_filters(kwargs.get("mutable", False), STATS)
        }

    def _is_frozen(self, path: Path) -> bool:
        anchors = [Anchor(rule, prefix, ()) for rule, prefix in carried(type(self.model))]
        return any(a.rule.request.stats and a.selects(path, "mean", "var") for a in anchors)

    def norms(self) -> list[Layer]:
        # Only a run shows a norm's epsilon, and the norms that keep no statistics.
        guessed = {path: NormFacts(1e-5, self._is_frozen(path)) for path in self.statistics}
        seen = layers_seen(self.model, carried(type(self.model))[-1][0])
        return [
            Layer(
                paths.join(path),
                *(self.statistics.get(path, {}).get(name) for name in ("mean", "var")),
                *(self.params.get((*path, name)) for name in ("scale", "bias")),
                count=self.statistics.get(path, {}).get("count"),
                epsilon=facts.epsilon,
                frozen=facts.frozen,
            )
            for path, facts in (guessed | seen).items()
            if facts is not None
        ]

    def arrays(self) -> list[Array]:
        return jax.tree.leaves(self.variables)

    def input_layers(self) -> tuple[set[int], bool]:
        # A batch has the rank of the kernel that reads it.
        ranks = {np.ndim(value) for path, value in self.params.items() if path[-1] == "kernel"}
        return ranks, any(path[-1] == "embedding" for path in self.params)

    def survey(self, tool: Tool) -> Survey:
        def run(stats: Stats, variables: Mapping[str, Any], *inputs: object) -> Mapping[str, Any]:
            return self.model.apply({**variables, STATS: stats}, *inputs, **self.kwargs)[1][STATS]

        def pools(stats: Stats) -> dict[str, Pooled]:
            found = {path: norm["mean"] for path, norm in statistics_by_path(stats).items()}
            return {paths.join(p): Pooled(pool.moments, pool.pending) for p, pool in found.items()}

        return Survey(self.empty_pools, self.variables, run, pools)
