import gc
import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and slow other workers.

from pathlib import Path

import hypothesis
import jax
import pytest

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, help="how many programs tests/fusion/generated draws")
    parser.addoption("--quick-compiler", action="store_true", help="do not optimize machine code")


def pytest_configure(config):
    """`-m gpu` runs on the GPU. All other tests run on 8 CPU devices, even if a GPU is visible."""
    jax.config.update("jax_num_cpu_devices", 8)
    gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep many more.
    if config.getoption("markexpr").startswith("gpu"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the card.
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # For the commands that tests start.
        jax.config.update("jax_platforms", "cpu")
        if config.getoption("quick_compiler"):
            _compile_quickly()
        if config.getoption("programs"):  # No later run would ask for those programs.
            return
        # Most of a test's time is compilation, which the workers and later runs can share.
        jax.config.update("jax_compilation_cache_dir", str(TESTS.parent / ".cache/jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _compile_quickly():
    """Turns off XLA's slowest steps, here and in the commands that tests start."""
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    # Cutting a program up for several threads only adds work where every core runs tests.
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_runtest_setup(item):
    if item.get_closest_marker("optimized") and item.config.getoption("quick_compiler"):
        pytest.skip("needs XLA's optimizations: run `make test-numbers`")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def each_platform(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX finds no GPU")
    with jax.default_device(device):
        yield


@pytest.fixture
def free_launches(monkeypatch):
    """Lets a small block reach the rewrites that pay on a card only at size."""
    monkeypatch.setattr("jbn._fusion.products.costs._INPUT_STATISTICS_LAUNCHES", 0)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


hypothesis.settings.register_profile(
    "jbn",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jbn")
