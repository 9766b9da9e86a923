"""Keeping pickles loadable: they name each class and function by its module."""

import sys
from collections.abc import Mapping
from typing import Any

# The private modules that released pickles name, and those that now have their names.
_MOVED = {
    "jbn._weights.diagnosis_report": "jbn._tools.diagnosis_report",
    "jbn._weights.peers": "jbn._weights.frameworks.table",
    "jbn.nnx._diagnose": "jbn.nnx._survey",
    "jbn.nnx._recalibrate": "jbn.nnx._survey",
    "jbn.linen._rules": "jbn.linen._scopes.rules",
    "jbn.linen._subclass": "jbn.linen._scopes.subclass",
}


def publish(namespace: Mapping[str, Any]) -> None:
    """Makes new pickles name a package for its public names, and old ones find what has moved."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if hasattr(value, "__qualname__") and "._" in value.__module__:
            value.__module__ = namespace["__name__"]
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED.items() if new in sys.modules})
