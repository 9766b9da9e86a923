import jax
import jax.numpy as jnp
import pytest

from jbn._bench import agreement, layers, timing
from jbn._bench.cases import BOTH_WAYS
from jbn._bench.layers import Layer
from jbn._bench.measure import Candidate
from jbn._bench.networks import MODES, Network


def giving(value, launch=lambda: None):
    return lambda: (Candidate(launch, lambda _: None, {}), [jnp.full(3, value)])


def raising(error):
    def function():
        raise error

    return function


def test_what_goes_wrong_becomes_a_row_and_the_rest_is_timed():
    race = timing.Race(Layer((2, 2)), BOTH_WAYS)
    race.enter(
        {
            "wrong": giving(1.01),
            "nan": giving(jnp.nan),
            "large": raising(RuntimeError("RESOURCE_EXHAUSTED: while allocating")),
            "broken": raising(KeyError("sm_90")),
            "late": giving(1.0, raising(MemoryError())),
            "right": giving(1.001),
            "flax": giving(1.0),
        }
    )
    rows = race.rows(race.sample(2, deadline=float("inf")), calls=1)
    assert {name: row.problem for name, row in rows.items()} == {
        "wrong": "disagrees with flax by 1.0%",
        "nan": "disagrees with flax (not finite)",
        "large": "out of memory",
        "broken": "failed: KeyError: 'sm_90'",
        "late": "out of memory",
        "right": None,
        "flax": None,
    }
    assert all((row.seconds is None) == bool(row.problem) for row in rows.values())


def test_a_flax_that_is_not_finite_does_not_take_the_others_with_it():
    race = timing.Race(Layer((2, 2)), BOTH_WAYS)
    race.enter({"jbn": giving(1.0), "flax": giving(jnp.inf)})
    assert list(race.running) == ["jbn"] and list(race.problems) == ["flax"]


def test_a_layer_at_the_floor_has_all_of_a_copys_bandwidth():
    race = timing.Race(Layer((2, 2), residual=True), BOTH_WAYS)
    race.enter(dict.fromkeys(["jbn", "flax", "copy"], giving(1.0)))
    rows = race.rows({"jbn": [20.0], "flax": [40.0], "copy": [4.0]}, calls=4)
    assert [(r.seconds, r.bandwidth_share) for r in rows.values()] == [(5, 1), (10, 0.5), (1, 1)]


def test_only_a_networks_gradients_on_an_accelerator_get_room_for_tf32():
    one, network = jnp.ones(3), Network(MODES[2], 4, 64, "float32")
    assert agreement.excess(network, [one, 1.12 * one], [one, one], "gpu") is None
    assert agreement.excess(network, [one, one, 1e-7 * one], [one, one, -1e-7 * one], "cpu") is None
    for case, got, platform in [
        (network, [one, 1.12 * one], "cpu"),
        (network, [1.12 * one, one], "gpu"),
        (Layer((2, 2)), [one, 1.12 * one], "gpu"),
    ]:
        assert agreement.excess(case, got, [one, one], platform) == pytest.approx(0.12)


@pytest.mark.slow
def test_a_small_layer_gets_more_data_than_a_cache_holds_and_long_launches():
    layer = Layer((256, 7, 7, 512), "bfloat16")
    work = timing.workload(layer, "gpu")
    buffers = {data.x.unsafe_buffer_pointer() for launch in work for data in launch}
    assert len(buffers) * layer.nbytes > 5 * 50e6 and len(work[0]) * layer.nbytes > 100e6


@pytest.mark.peers
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Layer((64, 9, 9, 32), residual=True), marks=pytest.mark.exhaustive),
        pytest.param(Layer((64, 80, 50), "bfloat16", axis=1), marks=pytest.mark.exhaustive),
        Layer((8, 503, 61), "float16", residual=True),
        pytest.param(Network(MODES[2], 4, 64, "float32"), marks=pytest.mark.exhaustive),
    ],
    ids=lambda case: case.label,
)
def test_pytorch_computes_the_same_cases(case):
    rows = list(timing.measure(case, 1, skip=["flax", "flax-accurate", "jbn-convert", "copy"]))
    assert {(r.candidate, r.ran, r.problem) for r in rows} == {
        ("jbn", None, None),
        ("torch", "native", None),
    }


@pytest.mark.peers
def test_pytorch_gets_rank_three_in_a_format_that_it_has_a_kernel_for():
    from jbn._bench.pytorch import features_second, torch

    view = features_second(torch.zeros(8, 503, 61), -1)
    assert view.shape[1] == 61 and view.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.exhaustive
@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
def test_a_silent_fall_back_to_eager_mode_is_named():
    from jbn._bench import pytorch

    layer = Layer((4, 3, 3, 8))
    with pytorch.torch.compiler.set_stance("force_eager"):
        candidate, _ = pytorch.candidate(layer, BOTH_WAYS, [[layers.data(layer)]], compiled=True)
    assert candidate.figures["ran"] == "eager (native)"


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="no GPU")
def test_pytorch_reaches_cudnn_in_float16():
    pytest.importorskip("torch")
    rows = timing.measure(Layer((64, 56, 56, 64), "float16"), 1, skip=["torch-compile"])
    assert {(r.ran, r.problem) for r in rows} == {(None, None), ("cuDNN", None)}
