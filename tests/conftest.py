import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
from hypothesis import settings

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Compiling takes most of the time, and this way a third as long. JAX 0.11 drops the second flag.
QUICK = ["--xla_backend_optimization_level=0"]
QUICK += ["--xla_cpu_use_fusion_emitters=false"] * metadata.version("jax").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if "COINS_JAX_DATA" not in os.environ:
        pytest.skip("COINS_JAX_DATA does not name the folder of real data")
    return Path(os.environ["COINS_JAX_DATA"])


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """The same for all workers."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session", autouse=True)
def compile_cache(shared_folder):
    """Shared by the tests and the processes they start, and kept out of the user's own cache."""
    import jax

    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = str(shared_folder / "compile_cache")
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="session")
def tiny_run(shared_folder):
    """A system's undisturbed tiny run by the launcher, made once. It is not to be changed."""
    from runs import ROOT, train_flags

    def find(system):
        workdir = shared_folder / system
        out, err = workdir.with_suffix(".out"), workdir.with_suffix(".err")
        with filelock.FileLock(workdir.with_suffix(".lock")):
            if not out.exists():
                command = [sys.executable, *train_flags(system, workdir)]
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                err.write_text(done.stderr)
                out.write_text(done.stdout)
        return SimpleNamespace(workdir=workdir, stdout=out.read_text(), stderr=err.read_text())

    return find
