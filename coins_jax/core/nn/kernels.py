"""Chooses XLA's fastest kernels for this machine, program by program and not for the process."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from coins_jax.core.parallel.mesh import backend, target

# XLA's default CPU kernels leave Intel's matrix units (AMX) idle. oneDNN's use them for products
# with a bfloat16 result, but are slower than the default in float32.
_ONEDNN = (
    ("xla_cpu_experimental_onednn_custom_call", True),
    ("xla_cpu_experimental_ynn_fusion_type", ""),
)
# On a GPU, trying out kernels for every product takes minutes, and picks others at each start.
_NO_AUTOTUNING = ("xla_gpu_autotune_level", 0), ("xla_gpu_enable_triton_gemm", False)

Options = tuple[tuple[str, Any], ...]

# True while a program is traced that will be compiled for AMX.
on_amx = jax.make_user_context(False)


@functools.cache
def cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.exists() else ())


@functools.cache
def _xla_knows(options: Options) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _options(dtype: str) -> Options:
    wanted: Options = _NO_AUTOTUNING if backend() == "gpu" else ()
    if backend() == "cpu" and dtype == "bfloat16" and "amx_bf16" in cpu_features():
        wanted = _ONEDNN
    # The user's own flags win.
    wanted = tuple(each for each in wanted if each[0] not in os.environ.get("XLA_FLAGS", ""))
    return wanted if wanted and not target.value and _xla_knows(wanted) else ()


def jit(function: Callable[..., Any], dtype: str = "", **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` for a program with matrix products in `dtype`, or in its first argument's."""

    @functools.cache
    def compiled(options: Options) -> Callable[..., Any]:
        return jax.jit(function, compiler_options=dict(options), **jit_options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit may have options, and inside one even this sum is traced.
        if isinstance(jax.lax.add(0, 0), jax.core.Tracer):
            return compiled(())(*args, **kwargs)
        options = _options(dtype or args[0].dtype)
        with on_amx(options == _ONEDNN):
            return compiled(options)(*args, **kwargs)

    return call
