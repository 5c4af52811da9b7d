import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if "COINS_JAX_DATA" not in os.environ:
        pytest.skip("COINS_JAX_DATA does not name the folder of real data")
    return Path(os.environ["COINS_JAX_DATA"])


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Shared by the tests and the processes they start, and kept out of the user's own cache."""
    import jax

    folder = str(tmp_path_factory.mktemp("compile_cache"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
