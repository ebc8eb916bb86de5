import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would round to TF32
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # enough for a mirror to fetch a model; no test hangs

# Compiling takes most of the suite's time, and quicker code generation halves it. With XLA_FLAGS
# empty, tests compile as users do. The examples always do, and in CI so do the hub's models.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", QUICK + OLD_EMITTERS)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """A process can map only so many compiled programs."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
