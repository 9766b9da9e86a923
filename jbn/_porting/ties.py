"""Settling what shapes leave open, by trying the source's weights in the target."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbn._porting.differences import (
    Gap,
    Gaps,
    arrangements,
    difference,
    measure,
    relative,
    wide,
)
from jbn._porting.flow import UNCHANGED, Changes, Use
from jbn._porting.layers import ported
from jbn._porting.model_runners import Both
from jbn._porting.pairing import Pairer, Pairing
from jbn._weights.report import TransferError, listing

_MAX_TRIES = 24
_CLEARLY_BETTER = 3
_CONFIRMS_THE_ORDER = 1.25  # Less is enough where the values only confirm the order of use.


class _Try(NamedTuple):
    choices: dict[Use, Use]
    pairing: Pairing
    gaps: Gaps


class _Trial:
    """Runs the target with the source's weights, as a pairing would place them."""

    def __init__(self, both: Both, pairer: Pairer) -> None:
        self._both, self._pairer = both, pairer
        self.source = both.source.run.values(UNCHANGED)

    def __call__(self, choices: dict[Use, Use], fed: Sequence[Use] = ()) -> _Try:
        """If the uses in `fed` share an input, they get the source's, past any earlier fault."""
        pairing = self._pairer(functools.partial(_chosen, choices))
        weights = {
            ours.tensors[role].identity: values
            for ours, theirs in pairing.layers.items()
            for role, values in ported(theirs, ours).items()
        }
        target = self._both.target.run.values(Changes(weights, {}))
        pairs = [(use, pairing.uses[use]) for use in fed if use in pairing.uses]
        given = [self.source.inputs.get(theirs.number) for _, theirs in pairs]
        got = [target.inputs.get(ours.number) for ours, _ in pairs]
        if _are_one_array(given) and _are_one_array(got):
            (ours, theirs), *_ = pairs
            shared = _laid_out(self.source.inputs[theirs.number], target.inputs[ours.number])
            inputs = {use.step: shared for use, _ in pairs}
            target = self._both.target.run.values(Changes(weights, inputs))
        gaps = measure(pairing.uses, self.source, target, self._both.rounding)
        return _Try(choices, pairing, gaps)


def _are_one_array(arrays: list[np.ndarray | None]) -> bool:
    first = arrays[0] if arrays else None
    return first is not None and all(a is not None and np.array_equal(a, first) for a in arrays)


def _laid_out(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """The source's array in the target's layout, or the target's own if no layout fits."""
    options = arrangements(theirs, ours)
    return min(options, key=lambda a: relative(wide(a), wide(ours)), default=ours).astype(
        ours.dtype
    )


def settle(both: Both, pairer: Pairer, in_order: Pairing) -> Pairing:
    """Returns the pairing under which the target computes what the source does.

    Raises:
        TransferError: The values do not show which one that is, or a layout does not hold.
    """
    if not (in_order.ties or _of_unknown_layout(in_order)):
        return in_order
    best = _break_ties(_Trial(both, pairer))
    for use in _of_unknown_layout(best.pairing):
        gap = best.gaps.uses.get(use)
        if gap.output_differs if gap else best.gaps.results_differ:
            raise TransferError(
                f"{use.layer} gives other values with the weights of {best.pairing.uses[use].layer}"
                ". One of them is no standard layer, so the order of its axes cannot be known. Lay "
                "that tensor out yourself, and write `rename` by hand."
            )
    return best.pairing


def _of_unknown_layout(pairing: Pairing) -> list[Use]:
    """The uses of tensors that would fit as well with two axes swapped."""

    def is_square(shape: tuple[int, ...]) -> bool:
        return any(size > 1 and shape.count(size) > 1 for size in shape)

    return [
        ours
        for ours, theirs in pairing.uses.items()
        if None in (ours.layer.info.kind, theirs.layer.info.kind)
        and is_square(ours.layer.main.shape)
    ]


def _break_ties(attempt: _Trial) -> _Try:
    source = attempt.source

    def is_telling(candidates: list[Use]) -> bool:
        """False if this input gives equal outputs for different weights, as zeros do."""
        return not any(
            difference(source.outputs[a.number], source.outputs[b.number]) == 0
            and difference(a.layer.main.read(), b.layer.main.read()) > 0
            for a, b in itertools.pairwise(candidates)
            if not a.is_hidden
        )

    best, done = attempt({}), set()
    while tie := next((use for use in best.pairing.ties if use not in done), None):
        candidates = best.pairing.ties[tie]
        members = [ours for ours, theirs in best.pairing.uses.items() if theirs in candidates]
        done.update(members)
        winner = None
        if is_telling(candidates):
            agrees = _disagreements(best, members) == 0
            winner = best if agrees else _best_order(attempt, best.choices, members, candidates)
        if winner is None and not all(
            u.layer.path == best.pairing.uses[u].layer.path for u in members
        ):
            raise TransferError(_ambiguity(members, candidates))
        best = winner or best
    return best


def _best_order(
    attempt: _Trial, settled: dict[Use, Use], members: list[Use], candidates: list[Use]
) -> _Try | None:
    """Tries the order of use, and then other orders until one agrees."""
    tries = []
    for order in itertools.islice(itertools.permutations(candidates, len(members)), _MAX_TRIES):
        tries.append(attempt(settled | dict(zip(members, order, strict=True)), members))
        if _disagreements(tries[-1], members) == 0:
            break
    earliest = min(tries, key=lambda each: _disagreements(each, members))
    if _disagreements(earliest, members) < math.inf:
        return earliest
    return _nearest(tries, members, len(tries) == math.perm(len(candidates), len(members)))


def _chosen(choices: dict[Use, Use], use: Use, candidates: list[Use]) -> Use:
    return choices[use] if choices.get(use) in candidates else candidates[0]


def _joined(found: _Try, members: list[Use]) -> list[Gap]:
    """The gaps from where these layers' branches have joined."""
    return [gap for use, gap in found.gaps.uses.items() if all(map(use.follows, members))]


def _disagreements(found: _Try, members: list[Use]) -> float:
    """At how many layers after the join the models differ, before they first agree.

    A wrong order may agree in the end, since a deep or saturated network forgets its input.
    """
    differ = [*(gap.input_differs for gap in _joined(found, members)), found.gaps.results_differ]
    return math.inf if all(differ) else differ.index(False)


def _nearest(tries: list[_Try], members: list[Use], is_complete: bool) -> _Try | None:
    """No try agrees, so the target has a fault elsewhere. Returns one that is far the nearest."""
    distances = [
        next((g.input for g in _joined(each, members) if g.input < math.inf), each.gaps.results)
        for each in tries
    ]
    nearest, *others = sorted(distances)
    if not (is_complete and others and nearest < math.inf):
        return None
    margin = _CONFIRMS_THE_ORDER if distances[0] == nearest else _CLEARLY_BETTER
    if others[0] > margin * nearest:
        return tries[distances.index(nearest)]
    # The order makes no difference, as in a sum of the branches.
    return tries[0] if math.isclose(nearest, others[-1], rel_tol=1e-5) else None


def _ambiguity(members: list[Use], candidates: list[Use]) -> str:
    names = " or ".join(use.layer.name for use in candidates)
    return listing(
        "The pairing is ambiguous: these parallel layers have the same shapes, and trying the "
        "source's weights in them did not show which is which. Use an `x` with varied values, mend "
        "what else differs between the models, or write `rename` yourself and confirm it with "
        "`jbn.compare`. The candidates are",
        [f"for {use.layer}: {names}" for use in members],
    )
