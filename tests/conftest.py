import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
from hypothesis import settings

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The judge has tests of its own.
os.environ["COINS_JAX_JUDGE"] = "0"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Compiling takes most of the time, and this way a third as long.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
)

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

    folder = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(shared_folder / "compile_cache")
    )
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled kernel takes memory maps, and XLA aborts once Linux's 65,530 are used up."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture
def command(capsys):
    """Runs a command in this process. It returns what was printed or, if it fails, the one line."""
    import coins_jax.cli
    import erec_jax.cli

    def run(system, *flags, status=0):
        main = {"coins": coins_jax.cli.main, "erec": erec_jax.cli.main}[system]
        found, (out, err) = main(list(map(str, flags))), capsys.readouterr()
        assert found == status, err
        assert not status or err.splitlines()[-1].startswith("error: ")
        return err.splitlines()[-1] if status else out

    return run


@pytest.fixture
def copy_of(tiny_run, tmp_path):
    return lambda system: shutil.copytree(tiny_run(system).workdir, tmp_path / system)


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


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
        opened.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        yield opened
