"""NumPy's archives, without their pickles."""

import contextlib
import functools
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jbn._weights.formats.format import Format, check_size, explained, nbytes
from jbn._weights.report import TransferError
from jbn._weights.tensors import Tensor


def _read(path: Path, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    check_size(sum(member.file_size for member in archive.infolist()), path)

    def read(member: zipfile.ZipInfo, dtype: np.dtype) -> np.ndarray:
        with explained(path), archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False).view(dtype)

    found = {}
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            raise ValueError(f"it holds {member.filename!r}, which is not a NumPy array")
        with archive.open(member) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        name = member.filename.removesuffix(".npy")
        if dtype.hasobject:
            raise TransferError(
                f"{path} holds {name!r} as pickled objects, and unpickling can run code. Save "
                "one array per key, with keys such as 'layer1/bn/mean'."
            )
        if dtype == np.dtype("V2"):  # How NumPy writes bfloat16, a type it does not know.
            dtype = np.dtype(jnp.bfloat16)
        elif dtype.kind in "SUMm":
            continue
        tensor = Tensor(shape, dtype, functools.partial(read, member, dtype))
        check_size(nbytes(tensor), path)
        if nbytes(tensor) > member.file_size:
            raise ValueError(f"{name!r} declares more data than it holds")
        found[name] = tensor
    return found


FORMAT = Format((".npz",), _read, may_be_zip=True)
