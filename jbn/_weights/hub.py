"""Turning a `weights` argument into a file."""

import errno
import os
import re
from pathlib import Path

from jbn._extras import require
from jbn._weights.formats.table import EXTENSIONS

_FILES = ("model.safetensors", "pytorch_model.bin")
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class WeightsUnavailableError(ConnectionError):
    """The weights are not in the cache, and Hugging Face cannot be reached."""


def resolve_weights(weights: str | os.PathLike[str]) -> Path:
    """Returns an existing file as it is, and fetches a Hugging Face id into the cache.

    Raises:
        FileNotFoundError: There is no such file, no such model, or no weights in the model.
        WeightsUnavailableError: There is no network, and nothing in the cache.
    """
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(
            f"`weights` must be a Hugging Face id or a file name; got {type(weights).__name__}."
        )
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if weights and path.is_dir():  # As `save_pretrained` or a clone of a model leaves it.
        if file := next((path / name for name in _FILES if (path / name).is_file()), None):
            return file
        raise FileNotFoundError(f"The folder {path} has no {' or '.join(_FILES)}: name the file.")
    if (
        isinstance(weights, str)
        and _ID.fullmatch(weights)
        and path.suffix.lower() not in EXTENSIONS
    ):
        return _fetch(weights)
    raise FileNotFoundError(
        errno.ENOENT,
        "`weights` is neither an existing file nor a Hugging Face id such as timm/resnet18.a1_in1k",
        str(weights),
    )


def _fetch(model: str) -> Path:
    hub = require("huggingface_hub", f"Downloading {model}")
    errors = require("huggingface_hub.errors", f"Downloading {model}")
    # Without this, a machine with no network would wait for timeouts before it used the cache.
    for name in _FILES:
        if isinstance(cached := hub.try_to_load_from_cache(model, name), str):
            return Path(cached)
    for name in _FILES:
        try:
            return Path(hub.hf_hub_download(model, name))
        except Exception as error:
            # The client wraps a refusal by the server in the error it gives for no network.
            responses = (getattr(e, "response", None) for e in (error, error.__cause__))
            status = next((r.status_code for r in responses if r is not None), None)
            if status in (401, 403, 404):
                if status == 404 and isinstance(error, errors.EntryNotFoundError):
                    continue
                raise FileNotFoundError(
                    f"{model!r} is neither a file nor a model that Hugging Face serves (HTTP "
                    f"{status}). Check the spelling; a private model needs `hf auth login`."
                ) from error
            if isinstance(error, PermissionError) or getattr(error, "errno", 0) == errno.ENOSPC:
                raise
            raise WeightsUnavailableError(
                f"The weights of {model} are not in the cache, and huggingface.co cannot be "
                "reached. Connect to the network, or pass a file of weights."
            ) from error
    raise FileNotFoundError(f"The Hugging Face model {model} has no {' or '.join(_FILES)}.")
