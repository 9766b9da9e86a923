"""One all-or-nothing copy of parameters and statistics into a Flax model."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np

from jbn._tools import flax_models, paths
from jbn._tools.flax_models import FlaxModel, Slot
from jbn._tools.leaves import is_abstract, is_instance
from jbn._weights import buffers, layouts, refusals, renaming, tensors
from jbn._weights.formats.table import open_checkpoint
from jbn._weights.frameworks.table import FLAX_NAMES, framework_of
from jbn._weights.matching import Entry, Matching, match
from jbn._weights.report import TransferError, TransferReport, listing
from jbn._weights.tensors import COUNTERS, WEIGHT_NAMES, Weights
from jbn._weights.trees import from_tree

Target = TypeVar("Target")


def transfer(
    source: object,
    target: Target,
    *,
    rename: renaming.Rename | None = None,
    where: paths.Where | None = None,
    strict: bool = True,
    layers: Mapping[str, Any] | None = None,
) -> tuple[Target, TransferReport]:
    """Returns a copy of `target` with the parameters and running statistics of `source`.

    Leaf names are translated, and kernels are laid out for the target's type of layer. Each leaf
    gets the target's dtype and sharding, in a buffer of its own. Neither argument changes. It
    cannot check that the two architectures agree, for instance in padding or flatten order.

    Args:
        source: An NNX model, linen variables, a PyTorch module or state dict, a Keras model, or
            a file: `.safetensors`, `.npz`, `.msgpack`, `.pt`, `.pth`, `.bin` or `.ckpt`.
            Wrappers' prefixes such as `module.`, and optimizer state, are skipped.
        target: An NNX model or linen variables, which may come from `eval_shape`.
        rename: Maps runs of whole path segments of the source to the target's, as in
            `{"backbone": "", "head/1": "fc"}`, or is a function of the source's path
            (`"backbone/bn1/running_mean"`). `None` in place of a new name drops the tensor.
        where: Limits the copy and the report to part of the target: a glob, a list of globs, or
            a predicate on a leaf's path.
        strict: Whether a missing, unexpected or mismatched leaf is an error.
        layers: For linen variables, which do not record their layers: a map from globs to linen
            layers with the model's settings, as in `{"up": nn.ConvTranspose(8, (3, 3))}`.

    Returns:
        The new model or variables, and the report.

    Raises:
        TransferError: With `strict`, a leaf is missing, unexpected or mismatched. Always: nothing
            matches, a norm's parameters come without its statistics, a statistic is negative or
            not finite, a live source has another epsilon, a value overflows the target's dtype,
            or the source is ambiguous, damaged or too large.

    Examples:
        >>> import jbn
        >>> import numpy as np
        >>> from flax import nnx
        >>> state_dict = {"module.weight": np.ones((4, 2)), "module.bias": np.zeros(4)}
        >>> model, report = jbn.transfer(state_dict, nnx.Linear(2, 4, rngs=nnx.Rngs(0)))
        >>> report
        2 copied, 0 missing, 0 unexpected, 0 mismatched
    """
    model = flax_models.take_apart(target, "target", layers)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in _weights_of(model)):
        raise TypeError("`target` is being traced. Call `jbn.transfer` outside `jit`.")
    selected = model.slots
    if where is not None:
        chosen = set(paths.select([slot.path for slot in model.slots], where))
        selected = [slot for slot in model.slots if slot.path in chosen]
    with _open(source) as weights:
        matching = match(weights, model.slots, rename)
        if where is not None and isinstance(rename, Mapping):
            _check_rename_was_used(rename, matching)
        plan = _plan(weights, model, selected, matching, where)
        _refuse(weights, model, plan, strict)
        return model.rebuild(_new_leaves(weights, model, plan)), plan.report


@dataclasses.dataclass(frozen=True)
class _Plan:
    copies: list[Entry]
    layouts: list[layouts.Layout]
    unpaired: list[Entry]
    missing: list[Slot]
    counters: set[int]
    report: TransferReport


def _weights_of(model: FlaxModel) -> list[Any]:
    return [model.leaves[slot.index] for slot in model.slots]


def _open(source: object) -> contextlib.AbstractContextManager[Weights]:
    if isinstance(source, str | os.PathLike):
        return open_checkpoint(source)
    if framework := framework_of(source):
        weights = framework.weights(source)
    elif isinstance(source, Mapping) or hasattr(source, "params"):
        weights = from_tree(source)
    else:
        linen = is_instance(source, "flax.linen", "Module")
        raise TypeError(
            "`source` must be an NNX model, linen variables, a PyTorch module or state dict, a "
            f"Keras model or a file name; got {type(source).__name__}."
            + " A linen module holds no weights: pass its variables."
            * linen
        )
    return contextlib.nullcontext(weights)


def _check_rename_was_used(rename: Mapping[str, str | None], matching: Matching) -> None:
    """With a typo in `rename`, the layer that already has the new name would be copied."""
    entries = matching.paired + matching.unpaired
    old = next((old for old, new in rename.items() if new and new != old), None)
    if old is not None and all(entry.renamed == entry.bare for entry in entries):
        close = paths.near_misses(old, [entry.path for entry in entries])
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise TransferError(f"`rename` has {old!r}, which is in no path of the source.{hint}")


def _plan(
    source: Weights,
    model: FlaxModel,
    selected: list[Slot],
    matching: Matching,
    where: paths.Where | None,
) -> _Plan:
    counters = _counters(model)
    entries = {entry.slot.path: entry for entry in matching.paired if entry.slot}
    copies, moves, reasons = [], [], {}
    for slot in selected:
        if (entry := entries.get(slot.path)) is None:
            continue
        tensor, leaf = source.tensors[entry.key], model.leaves[slot.index]
        if slot.index in counters:
            if tensor.shape in ((), (1,), leaf.shape):  # PyTorch counts once for all channels.
                copies.append(entry)
                moves.append(lambda count, shape=leaf.shape: np.broadcast_to(count, shape))
            continue
        try:
            moves.append(
                layouts.to_flax(tensor, entry.is_torch_weight, slot.path, slot.layer, leaf)
            )
            copies.append(entry)
        except layouts.MismatchError as error:
            reasons[slot.path] = str(error)

    filled = {entry.slot.index for entry in copies if entry.slot} | counters
    unfilled = [slot for slot in selected if slot.index not in filled]
    missing = [slot for slot in unfilled if slot.path not in reasons]
    tied = {source.tensors[entry.key].identity for entry in matching.paired} - {None}
    unpaired = [e for e in matching.unpaired if source.tensors[e.key].identity not in tied]
    if where is None:
        unexpected = unpaired + matching.displaced
    else:
        unexpected = list(filter(_inside(selected, where), unpaired))
    report = TransferReport(
        copied=[entry.slot.path for entry in copies if entry.slot],
        missing=[slot.path for slot in missing],
        unexpected=[entry.path for entry in unexpected],
        mismatched=list(reasons),
        reasons=reasons,
        abstract=[
            slot.path
            for slot in model.slots
            if slot.index not in filled and is_abstract(model.leaves[slot.index])
        ],
    )
    return _Plan(copies, moves, unpaired, missing, counters, report)


def _counters(model: FlaxModel) -> set[int]:
    norms = refusals.norms(model.slots).values()
    return {leaves["count"].index for leaves in norms if "count" in leaves} | {
        slot.index
        for slot in model.slots
        if slot.key[-1] in COUNTERS and np.issubdtype(model.leaves[slot.index].dtype, np.integer)
    }


def _inside(selected: list[Slot], where: paths.Where) -> Callable[[Entry], bool]:
    """Tests whether a tensor without a place lies in the part of the target that is wanted."""
    wanted = paths.matcher(where)
    layers = {key[:-1]: slot for slot in selected for key in (slot.short_key, slot.key)}
    roots = {layer[:1] for layer in layers}

    def test(entry: Entry) -> bool:
        parent, name = entry.renamed[:-1], entry.renamed[-1]
        if parent[:1] not in roots:
            return False
        parent = layers[parent].key[:-1] if parent in layers else parent
        names = WEIGHT_NAMES if name == "weight" else [FLAX_NAMES.get(name, name)]
        return any(wanted(paths.join((*parent, name))) for name in names)

    return test


def _refuse(source: Weights, model: FlaxModel, plan: _Plan, strict: bool) -> None:
    report = plan.report
    faults = [
        refusals.statistics_left_behind(model, plan.copies, plan.unpaired),
        refusals.bad_statistics(source, model, plan.copies),
        refusals.different_epsilon(source, plan.copies),
    ]
    nothing = all(entry.slot and entry.slot.index in plan.counters for entry in plan.copies)
    if nothing:
        faults.append(f"Nothing in the source matched the target: {report}")
        if not report.unexpected:
            faults.append(listing("The source has", [entry.path for entry in plan.unpaired]))
    elif strict and (report.missing or report.unexpected or report.mismatched):
        faults.append(
            "The source does not fit the target. Map names with `rename`, take a part with "
            f"`where`, or accept this with `strict=False`: {report}"
        )
    if not any(faults):
        refusals.warn_of_unchecked_epsilon(source, plan.copies)
        return
    suggestion = renaming.suggest(
        {entry.bare: source.tensors[entry.key].shape for entry in plan.unpaired},
        {slot.short_key: tuple(model.leaves[slot.index].shape) for slot in plan.missing},
    )
    raise TransferError("\n".join(filter(None, [*faults, suggestion])), report)


def _new_leaves(source: Weights, model: FlaxModel, plan: _Plan) -> list[Any]:
    new: dict[int, Any] = {}
    origins: dict[int, str] = {}
    overflows, untied = [], []
    for entry, layout in zip(plan.copies, plan.layouts, strict=True):
        assert entry.slot is not None
        index, like = entry.slot.index, model.leaves[entry.slot.index]
        # Popping frees each tensor of a file as soon as it has been copied.
        stored = layout(source.tensors.pop(entry.key).read())
        values = buffers.cast(stored, like.dtype)
        if buffers.overflowed(stored, values):
            overflows.append(f"{entry.slot.path}: {stored.dtype} to {like.dtype}")
        del stored
        if index not in new:
            new[index], origins[index] = buffers.place(values, like), entry.path
        elif values.tobytes() != tensors.from_array(new[index], ()).read().tobytes():
            untied.append(f"{origins[index]} and {entry.path}")
        del values
    faults = [
        listing("Values overflow the target's dtype. Build it with a wider one", overflows),
        listing("The target ties weights that differ in the source. Pick one with `where`", untied),
    ]
    if any(faults):
        raise TransferError("\n".join(filter(None, faults)), plan.report)

    weights = {slot.index for slot in model.slots} - plan.counters
    for index, leaf in enumerate(model.leaves):
        if index in new:
            continue
        if isinstance(leaf, jax.ShapeDtypeStruct) and index not in weights:
            new[index] = buffers.initial(leaf, seed=index)
        else:
            new[index] = buffers.keep(leaf)
    return [new[index] for index in range(len(model.leaves))]
