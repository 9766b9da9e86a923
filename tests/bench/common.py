"""Compiles a function for an absent card, and reads the figures that the manual publishes."""

import jax
import pytest

import jbn
from jbn._bench import targets
from tests.support import cells


def compile_for(card, function, *arguments):
    with jbn.compiling_for(card):
        return jax.jit(function).lower(*targets.placed(arguments, card)).compile()


def published(after, row, column):
    """Returns what equals the figures in a cell of the first such table row after this text."""
    cell = cells("docs/performance.md", after, row)[column]
    return pytest.approx([float(figure) for figure in cell.split(",")], abs=0.03)
