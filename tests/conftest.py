import gc
import os
from pathlib import Path

import pytest
from PIL import Image

# The tests' tolerances and simulated devices are a CPU's, so any GPU stays out of them.
os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
# Away from the user's own cache, but kept between runs: compiling the kernels takes half a minute.
os.environ.setdefault("DCT_FLAX_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/dct-flax"))
# The library leaves JAX's cache to its caller. JAX reads these when it is imported.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(os.environ["DCT_FLAX_CACHE"], "xla")))
# With no JAX_COMPILATION_CACHE_MAX_SIZE, since JAX would then read every entry's age at each write.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The tests' programs run for milliseconds, so optimizing their code costs more than it saves.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true")
# Spares the compilers page faults. It applies to new processes: xdist's workers and their children.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432")
gc.set_threshold(5000, 10, 1000)  # As the command line does.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each subprocess compiles the source again.

# One worker starts on networks, which need no reader kernel, while the other compiles those kernels
# for both. Files that match no prefix are short, so they go last and the workers end together.
PREFIXES_IN_ORDER = (
    "tests/dct_flax/models/test_networks.py",
    "tests/input_pipeline/crop/",
    "tests/dct_flax/test_cost.py",
    "tests/input_pipeline/jpeg/",
    "tests/dct_flax/",
    "tests/released/",
    "tests/benchmarks/",
)


def pytest_collection_modifyitems(items):
    def get_prefix_index(item):
        return [*map(item.nodeid.startswith, PREFIXES_IN_ORDER), True].index(True)

    items.sort(key=get_prefix_index)


def pytest_collection_finish():
    gc.freeze()  # The imported modules stay alive, so no collection need visit them.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Restores Pillow's limit, which `cli.main` raises in a test or in a fixture of any scope."""
    previous = Image.MAX_IMAGE_PIXELS
    try:
        return (yield)
    finally:
        Image.MAX_IMAGE_PIXELS = previous


@pytest.fixture(autouse=True)
def enable_optimizations_if_marked(request):
    if not any(map(request.node.get_closest_marker, ("optimized", "gpu_compile"))):
        yield
        return
    import jax

    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real images that DCT_FLAX_TEST_DATA names. Tests on it skip without it."""
    folder = os.environ.get("DCT_FLAX_TEST_DATA")
    if not folder:
        pytest.skip("DCT_FLAX_TEST_DATA is not set")
    return Path(folder)
