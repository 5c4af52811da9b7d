"""The machine a command runs on: compile cache, allocator, default precision and speed."""

import functools
import logging
import os
import platform
import timeit
from pathlib import Path

import absl.logging
import fsspec.config
import jax

from coins_jax.core import heap
from coins_jax.core.configs import Dtype
from coins_jax.core.layers import contract
from coins_jax.core.mesh import backend


def configure() -> None:
    """For commands: `tune`, and silence from libraries whose faults are told in one line."""
    tune()
    # The hub's client would log each retry before the one line that says it cannot be reached.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Orbax's threads would each log a traceback before the one line that says the disk is full.
    for logger in (absl.logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.disabled = True


def tune() -> None:
    """Process-wide settings, for entry points to call before JAX starts its threads."""
    if platform.libc_ver()[0] == "glibc":
        heap.keep_freed_memory()
    # On a GPU, trying out kernels for every product takes minutes, and picks others at each start.
    untuned = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    if untuned not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{untuned} {flags}".strip()
    # Other hosts write to the workdir too, so a bucket's listings may not be cached.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "coins-jax"))
        # A command runs dozens of small programs too, and these add up to seconds.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def resolve_dtype(dtype: Dtype) -> str:
    """`auto` is bfloat16 where the hardware multiplies it natively; emulated, it is the slower."""
    if dtype != "auto":
        return dtype
    if backend() != "cpu":
        return "bfloat16"
    cpu = Path("/proc/cpuinfo")
    return "bfloat16" if cpu.exists() and "avx512_bf16" in cpu.read_text() else "float32"


@functools.cache
def matmul_speed(dtype: str) -> float:
    """The FLOP/s of one device on a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Not ones, which a GPU multiplies faster than real data.
    matrix = jax.numpy.sin(jax.numpy.arange(size * size)).reshape(size, size).astype(dtype)
    square = jax.jit(lambda x: contract("ij,jk->ik", dtype, x, x))
    return 2 * size**3 / min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1))
