"""Reads an error's advice, and runs the code in it."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbn


def advice_of(call, *phrases):
    """Returns the message of the call's error or warning, which must hold the phrases."""
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.simplefilter("error", UserWarning)
        call()
    message = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    return message


def code_in(message, start):
    """Returns the message's first piece of code in backticks that begins with `start`."""
    return next(code for code in re.findall(r"`([^`]+)`", message) if code.startswith(start))


def run(message, start, **names):
    """Evaluates the message's code that begins with `start`, as a user would who pastes it."""
    libraries = {"jax": jax, "jnp": jnp, "jbn": jbn, "nn": nn, "nnx": nnx}
    return eval(code_in(message, start), libraries | names)


def keyword(message, name, **names):
    """Returns the keyword argument that the message spells out, as a dict."""
    return run(f"`dict({code_in(message, name + '=')})`", "dict", **names)
