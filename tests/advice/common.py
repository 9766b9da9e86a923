"""Reading an error's advice, and running the code in it."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbn


def advice_of(call, *phrases):
    """The message of the error or warning that the call gives. It must hold the phrases."""
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.simplefilter("error", UserWarning)
        call()
    message = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    return message


def code_in(message, start):
    """The first piece of code in backticks that starts so."""
    return next(code for code in re.findall(r"`([^`]+)`", message) if code.startswith(start))


def run(message, start, **names):
    """Evaluates that piece of code, as a user would who pastes it."""
    libraries = {"jax": jax, "jnp": jnp, "jbn": jbn, "nn": nn, "nnx": nnx}
    return eval(code_in(message, start), libraries | names)


def keyword(message, name, **names):
    """The keyword argument that the message spells out, as a dict."""
    return run(f"`dict({code_in(message, name + '=')})`", "dict", **names)
