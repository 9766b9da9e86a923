"""Reading checkpoint files through their formats' own libraries, without running their code."""

import argparse
import contextlib
import errno
import functools
import math
import os
import pathlib
import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbn._extras import require
from jbn._weights.report import TransferError
from jbn._weights.tensors import Tensor, Weights
from jbn._weights.trees import from_tree

LIMIT_VARIABLE = "JBN_MAX_CHECKPOINT_BYTES"
_MAX_BYTES = 16 * 2**30
# Weights hardly compress, so a small file that unpacks to a lot is damaged or hostile.
_MAX_RATIO, _ANY_RATIO_BELOW = 100, 256 * 2**20

_SAFETENSORS_DTYPES = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8,
    "U64": np.uint64, "U32": np.uint32, "U16": np.uint16, "U8": np.uint8,
    "C64": np.complex64, "BOOL": np.bool_,
}  # fmt: skip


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
        with _explained(path):
            reader = _choose_reader(path, start)
            _check_size(path.stat().st_size, path)
            weights = from_tree(reader(path, stack))
            if not weights.tensors:
                raise TransferError(f"{path} holds no tensors.")
            _check_size(max(map(_bytes, weights.tensors.values())), path)
        yield weights


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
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


def _choose_reader(path: Path, start: bytes) -> Callable[[Path, contextlib.ExitStack], Any]:
    if not start:
        raise TransferError(f"{path} is empty. Save or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise TransferError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise TransferError(f"{path} is a web page, not the weights. Download the raw file.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise TransferError(
            f"{path} does not have the extension of a checkpoint that jbn reads: {_LISTED}."
        )
    is_zip, is_safetensors = start.startswith(b"PK\x03\x04"), start[5:10] == b'\0\0\0{"'
    if is_safetensors and reader is not _read_safetensors:
        raise TransferError(f"{path} is a safetensors file. Give it the extension .safetensors.")
    if is_zip and reader in (_read_safetensors, _read_msgpack):
        raise ValueError("it is a zip archive, as .pt and .npz files are")
    if reader is _read_torch and not (is_zip or start.startswith(b"\x80")):
        raise ValueError("it was not written by torch.save")
    return reader


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * getattr(tensor.dtype, "itemsize", 1)


def _check_size(declared: int, path: Path) -> None:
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


def _read_safetensors(path: Path, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    safetensors = require("safetensors", "Reading a .safetensors file")
    # The library compares the header with the file's length before it reads any tensor.
    try:  # Mapped pages would count as this process's memory.
        handle = safetensors.safe_open(str(path), "np", backend="pread")
    except TypeError:  # Releases without `backend`.
        handle = safetensors.safe_open(str(path), "np")
    file = stack.enter_context(handle)
    found = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)
        code = header.get_dtype()
        dtype = np.dtype(_SAFETENSORS_DTYPES[code]) if code in _SAFETENSORS_DTYPES else code
        read = _explained(path)(functools.partial(file.get_tensor, name))
        found[name] = Tensor(tuple(header.get_shape()), dtype, read)
    return found


def _read_npz(path: Path, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    _check_size(sum(member.file_size for member in archive.infolist()), path)

    def read(member: zipfile.ZipInfo, dtype: np.dtype) -> np.ndarray:
        with _explained(path), archive.open(member) as stream:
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
        _check_size(_bytes(tensor), path)
        if _bytes(tensor) > member.file_size:
            raise ValueError(f"{name!r} declares more data than it holds")
        found[name] = tensor
    return found


def _read_msgpack(path: Path, stack: contextlib.ExitStack) -> Any:
    from flax import serialization

    # msgpack refuses any length that exceeds the input's.
    return serialization.msgpack_restore(path.read_bytes())


def _read_torch(path: Path, stack: contextlib.ExitStack) -> Any:
    _check_size(_torch_declared_bytes(path), path)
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


def _torch_declared_bytes(path: Path) -> int:
    """A lower bound on what `torch.load` will allocate."""
    with path.open("rb") as stream:
        if stream.read(2) == b"PK":
            with zipfile.ZipFile(stream) as archive:
                return sum(member.file_size for member in archive.infolist())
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


_READERS = {
    ".safetensors": _read_safetensors,
    ".npz": _read_npz,
    ".msgpack": _read_msgpack,
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], _read_torch),
}
EXTENSIONS = tuple(_READERS)
_LISTED = ", ".join(EXTENSIONS)
