"""Resolving a `weights` argument, against a stand-in for the client's network calls."""

import types

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from jbn._weights.hub import resolve_weights


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and `hub.answers`: for each file name, a path or an error."""
    state = types.SimpleNamespace(answers={}, cache=tmp_path)

    def download(model, name):
        if isinstance(state.answers[name], Exception):
            raise state.answers[name]
        return state.answers[name]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def http_error(kind, status):
    error = kind("refused")
    error.response = types.SimpleNamespace(status_code=status)
    return error


def test_files_and_folders(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="name the file"):
        resolve_weights(tmp_path)
    file = tmp_path / "model.safetensors"
    file.touch()
    assert resolve_weights(file) == resolve_weights(str(file)) == resolve_weights(tmp_path) == file


@pytest.mark.parametrize("name", ["runs/best.PT", "resnet18", "a/b/c", "./a", ""])
def test_a_missing_file_is_not_looked_up(hub, name):
    with pytest.raises(FileNotFoundError, match="neither an existing file"):
        resolve_weights(name)


def test_the_cache_needs_no_network(hub):
    model = hub.cache / "models--someone--net"
    file = model / "snapshots" / "abc" / "model.safetensors"
    for path, text in ((file, ""), (model / "refs" / "main", "abc")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert resolve_weights("someone/net") == file


def test_no_network_and_nothing_cached(hub):
    hub.answers["model.safetensors"] = errors.LocalEntryNotFoundError("offline")
    with pytest.raises(ConnectionError, match="not in the cache"):
        resolve_weights("someone/net")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_an_unknown_model(hub, status):
    hub.answers["model.safetensors"] = http_error(OSError, status)
    with pytest.raises(FileNotFoundError, match="Check the spelling"):
        resolve_weights("someone/net")


def test_a_model_with_only_a_pytorch_file(hub):
    absent = http_error(errors.EntryNotFoundError, 404)
    hub.answers.update({"model.safetensors": absent, "pytorch_model.bin": "cached.bin"})
    assert resolve_weights("someone/net").name == "cached.bin"
    hub.answers["pytorch_model.bin"] = absent
    with pytest.raises(FileNotFoundError, match="has no model"):
        resolve_weights("someone/net")
