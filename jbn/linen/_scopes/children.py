"""This module remembers which classes of layer have frozen a child while they ran.

A child that a compact method makes exists only in a run, and an optimizer has no input with which
to run the model. But the run that gives a gradient comes before the update that uses it. So the
run leaves a note on the class, and the update raises if there is one that it has not accounted for.
"""

import weakref
from collections.abc import Iterable

import flax.linen as nn

from jbn.linen._scopes.rules import Classes, Path, bindings, original

_NOTES = weakref.WeakKeyDictionary[type, set[Path]]()


def note_frozen_child(child: nn.Module) -> None:
    """Notes the path from each layer above a bound module to that module."""
    above: Classes = {}
    layer = child
    while isinstance(layer.parent, nn.Module):
        layer = layer.parent
        above.setdefault(layer.path, set()).add(original(type(layer)))
    # A lifted transform cuts the chain of parents, but a rule in force has seen the layers.
    for binding in bindings(child.scope):
        for path in (child.path[:end] for end in range(len(child.path))):
            above.setdefault(path, set()).update(binding.classes.get(path, ()))
    if not above.get(()):
        above[()] = {nn.Module}  # The model is not known, so the note is for any.
    for path, classes in above.items():
        for cls in classes:
            _NOTES.setdefault(cls, set()).add(child.path[len(path) :])


def unseen_frozen_children(seen: Classes, parameters: Iterable[Path]) -> list[Path]:
    """Returns the layers that a run has frozen, and that are not among those `seen` without one."""
    found = []
    for path in parameters if _NOTES else ():
        layers = [path[:end] for end in range(len(path))]
        # The innermost layer that shows itself is the one whose compact method makes the rest.
        maker = max((layer for layer in layers if layer in seen), key=len, default=())
        noted = {maker + rest for cls in seen.get(maker, ()) for rest in _NOTES.get(cls, ())}
        noted |= _NOTES.get(nn.Module, set())
        found += [layer for layer in layers if layer in noted and layer not in seen]
    return found
