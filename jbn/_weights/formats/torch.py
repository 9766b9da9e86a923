"""What `torch.save` writes, loaded with `weights_only=True`."""

import argparse
import contextlib
import pathlib
import pickle
import pickletools
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jbn._extras import require
from jbn._weights.formats.format import Format, check_size
from jbn._weights.report import TransferError


def _read(path: Path, stack: contextlib.ExitStack) -> Any:
    check_size(_declared_bytes(path), path)
    torch = require("torch", f"Reading a {path.suffix.lower()} file")
    # Leaving `safe_globals` removes its entries, so those the user allowed are not given to it.
    allowed = torch.serialization.get_safe_globals()
    plain_data = [entry for entry in _plain_data_types() if entry not in allowed]
    with warnings.catch_warnings(), torch.serialization.safe_globals(plain_data):
        warnings.simplefilter("ignore")  # Advice on pickle protocols, before the real error.
        try:
            with path.open("rb") as stream:
                return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (name := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError("its pickle is not one of plain tensors") from error
            raise TransferError(
                f"{path} holds a pickled {name[1]}, and unpickling that can run code "
                "(jbn loads with weights_only=True). Where you trust the file, save the weights "
                "alone: `torch.save(model.state_dict(), file)`."
            ) from error


def _declared_bytes(path: Path) -> int:
    """A lower bound on what `torch.load` will allocate."""
    with path.open("rb") as stream:
        if (start := stream.read(2)) == b"PK":
            with zipfile.ZipFile(stream) as archive:
                return sum(member.file_size for member in archive.infolist())
        if not start.startswith(b"\x80"):
            raise ValueError("it was not written by torch.save")
        # The format before PyTorch 1.6: three small pickles, then one in which the last integer
        # of each storage's id is its length.
        stream.seek(0)
        largest = last = 0
        for _ in range(4):
            for operation, argument, _ in pickletools.genops(stream):
                if operation.name.startswith(("BININT", "LONG1")) and isinstance(argument, int):
                    last = argument
                elif operation.name == "BINPERSID":
                    largest = max(largest, last)
            if not stream.peek(1):
                break
        return largest


def _plain_data_types() -> list[Any]:
    """What training scripts save beside the weights: arguments, paths and NumPy numbers."""
    builders = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    numpy_1 = [(f, f"numpy.core.multiarray.{getattr(f, '__name__', '')}") for f in builders]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    paths = [(pathlib.PurePosixPath, f"{m}.PosixPath") for m in ("pathlib", "pathlib._local")]
    return [argparse.Namespace, np.ndarray, np.dtype, *builders, *numpy_1, *dtypes, *paths]


FORMAT = Format((".pt", ".pth", ".bin", ".ckpt"), _read, may_be_zip=True)
