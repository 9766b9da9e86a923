"""A generated function that runs plainly runs under `fuse`, and gives the same results.

`make test` draws a few programs for each aim, and `make test-generated` draws thousands.
"""

import itertools
import math
import zlib

import hypothesis
import pytest

from tests.fusion.generated import running
from tests.fusion.generated.programs import PAIRS, programs

_ENDINGS = ("residual", "activation", "pooling")
AIMS = [
    ("foreign norm", *_ENDINGS, "folded", "convolution"),
    ("foreign norm", *_ENDINGS, "folded while tracing", "convolution"),
    ("foreign norm", *_ENDINGS, "input statistics"),
    ("halves joined", *_ENDINGS, "input statistics", "convolution"),
    # Without a residual, pooling takes another route.
    ("activation", "pooling"),
    ("activation", "pooling", "folded"),
    ("input statistics",),
    ("look-alike",),
    (),
]
"""Lists what the first norm of a program is built to reach. The last aim leaves all to chance."""
_QUICK = 4


def pytest_generate_tests(metafunc):
    if "aim" not in metafunc.fixturenames:
        return
    aims, count = [(aim, 0) for aim in AIMS], _QUICK
    total = metafunc.config.getoption("programs")
    if total:
        aims += [(pair, 1) for pair in PAIRS] + [((), seed) for seed in range(1, 30)]
        count = math.ceil(total / len(aims))
    names = [f"{' + '.join(aim) or 'anything'}, {seed}" for aim, seed in aims]
    metafunc.parametrize(("aim", "seed", "count"), [(*aim, count) for aim in aims], ids=names)


@pytest.fixture
def input_statistics_pay(monkeypatch):
    """Lets a product of a few rows reach the rewrite that pays only for many thousands."""
    monkeypatch.setattr(
        "jbn._fusion.products.costs._input_statistics_pay",
        lambda machine, site: site.output.size >= 4 * site.channels,
    )


@pytest.mark.usefixtures("input_statistics_pay")
def test_fuse_keeps_the_results(aim, seed, count, record_property):
    reached = {}

    @hypothesis.seed(zlib.crc32(repr((aim, seed)).encode()))
    @hypothesis.settings(max_examples=count, report_multiple_bugs=False)
    @hypothesis.given(programs(aim))
    def agrees(program):
        if program not in reached:
            reached[program] = running.run(program)

    agrees()
    norms = list(itertools.chain.from_iterable(reached.values()))
    assert "look-alike" in aim or any(rewrites >= set(aim) for rewrites in norms)
    for program, found in reached.items():
        record_property(repr(program), sorted(set().union(*found)))


def test_the_aims_hold_each_pair_of_rewrites():
    assert len(PAIRS) == 30
    assert [pair for pair in PAIRS if not any(set(pair) <= set(aim) for aim in AIMS)] == []
