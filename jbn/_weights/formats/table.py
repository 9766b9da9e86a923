"""Reading checkpoint files through their formats' own libraries, without running their code."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from jbn._weights.formats import msgpack, npz, safetensors, torch
from jbn._weights.formats.format import Format, check_size, explained, nbytes
from jbn._weights.report import TransferError
from jbn._weights.tensors import Weights
from jbn._weights.trees import from_tree

FORMATS = (safetensors.FORMAT, npz.FORMAT, msgpack.FORMAT, torch.FORMAT)
_BY_EXTENSION = {extension: each for each in FORMATS for extension in each.extensions}
EXTENSIONS = tuple(_BY_EXTENSION)
_LISTED = ", ".join(EXTENSIONS)


@contextlib.contextmanager
def open_checkpoint(file: str | os.PathLike[str]) -> Iterator[Weights]:
    """Opens a checkpoint, whose tensors can be read until the block ends.

    Raises:
        OSError: The file cannot be opened.
        TransferError: It is damaged, too large, or not what its extension says.
        ImportError: The library of its format is not installed.
    """
    path = Path(file).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such checkpoint file", str(path))
    if not path.is_file():
        raise TransferError(f"{path} is not a file. Pass one checkpoint file ({_LISTED}).")
    with path.open("rb") as stream:
        start = stream.read(64)
    with contextlib.ExitStack() as stack:
        with explained(path):
            reader = _choose(path, start).read
            check_size(path.stat().st_size, path)
            weights = from_tree(reader(path, stack))
            if not weights.tensors:
                raise TransferError(f"{path} holds no tensors.")
            check_size(max(map(nbytes, weights.tensors.values())), path)
        yield weights


def _choose(path: Path, start: bytes) -> Format:
    if not start:
        raise TransferError(f"{path} is empty. Save or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise TransferError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise TransferError(f"{path} is a web page, not the weights. Download the raw file.")
    chosen = _BY_EXTENSION.get(path.suffix.lower())
    if chosen is None:
        raise TransferError(
            f"{path} does not have the extension of a checkpoint that jbn reads: {_LISTED}."
        )
    for other in FORMATS:
        if other is not chosen and other.recognizes(start):
            right = other.extensions[0]
            raise TransferError(f"{path} is a {right[1:]} file. Give it the extension {right}.")
    if start.startswith(b"PK\x03\x04") and not chosen.may_be_zip:
        raise ValueError("it is a zip archive, as .pt and .npz files are")
    return chosen
