"""What a format has to provide, and the guards that its reader uses."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jbn._weights.report import TransferError
from jbn._weights.tensors import Tensor

LIMIT_VARIABLE = "JBN_MAX_CHECKPOINT_BYTES"
_MAX_BYTES = 16 * 2**30
# Weights hardly compress, so a small file that unpacks to a lot is damaged or hostile.
_MAX_RATIO, _ANY_RATIO_BELOW = 100, 256 * 2**20


class Format(NamedTuple):
    """One kind of checkpoint file.

    Attributes:
        read: Returns a tree of arrays or `Tensor`s. What it puts on the stack stays open for them.
        recognizes: Whether a file's first bytes can only be this format's.
        may_be_zip: Whether such a file can be a zip archive.
    """

    extensions: tuple[str, ...]
    read: Callable[[Path, contextlib.ExitStack], object]
    recognizes: Callable[[bytes], bool] = lambda start: False
    may_be_zip: bool = False


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns whatever a library raises for a damaged file into one line."""
    try:
        yield
    except (TransferError, ImportError, MemoryError):
        raise
    except Exception as error:
        reason = re.split(r"\n|\. ", str(error).strip())[0][:160] or type(error).__name__
        raise TransferError(
            f"{path} cannot be read as a {path.suffix.lower()} file ({reason}). It is truncated, "
            "damaged or of another format: save or download it again."
        ) from error


def nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * getattr(tensor.dtype, "itemsize", 1)


def check_size(declared: int, path: Path) -> None:
    size = path.stat().st_size
    limit = min(_MAX_BYTES, max(_ANY_RATIO_BELOW, _MAX_RATIO * size))
    if setting := os.environ.get(LIMIT_VARIABLE):
        if not setting.isdecimal():
            raise TransferError(f"{LIMIT_VARIABLE} must be a number of bytes; got {setting!r}.")
        limit = int(setting)
    if declared > limit:
        raise TransferError(
            f"{path} ({size:,} bytes) declares {declared:,} bytes of data, over the limit of "
            f"{limit:,}. If you trust the file, set {LIMIT_VARIABLE} to raise the limit."
        )
