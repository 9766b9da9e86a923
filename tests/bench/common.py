"""Compiles a function for an absent card."""

import jax

import jbn
from jbn._bench import targets


def compile_for(card, function, *arguments):
    with jbn.compiling_for(card):
        return jax.jit(function).lower(*targets.placed(arguments, card)).compile()
