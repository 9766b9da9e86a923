"""What `flax.serialization.to_bytes` writes."""

import contextlib
from pathlib import Path

from jbn._weights.formats.format import Format


def _read(path: Path, stack: contextlib.ExitStack) -> object:
    from flax import serialization

    # msgpack refuses any length that exceeds the input's.
    return serialization.msgpack_restore(path.read_bytes())


FORMAT = Format((".msgpack",), _read)
