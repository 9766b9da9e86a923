import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax


def pytest_configure(config):
    """`-m gpu` runs on the GPU. All other tests run on 8 CPU devices, even if a GPU is visible."""
    jax.config.update("jax_num_cpu_devices", 8)
    if config.getoption("markexpr") == "gpu":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the card.
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # For the commands that tests start.
        jax.config.update("jax_platforms", "cpu")


hypothesis.settings.register_profile(
    "jbn",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jbn")
