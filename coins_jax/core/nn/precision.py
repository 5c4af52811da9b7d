"""This machine's default precision, and its speed."""

import functools
import timeit

import jax

from coins_jax.core.configs import Dtype
from coins_jax.core.nn import int8, kernels
from coins_jax.core.nn.layers import times
from coins_jax.core.parallel.mesh import backend


def resolve_dtype(dtype: Dtype) -> str:
    """`auto` is bfloat16 where the hardware multiplies it natively; emulated, it is the slower."""
    if dtype not in ("auto", "int8"):
        return dtype
    if backend() != "cpu":
        return "bfloat16"
    return "bfloat16" if kernels.cpu_features() & {"avx512_bf16", "amx_bf16"} else "float32"


def uses_int8(dtype: Dtype) -> bool:
    """Whether large matrices that do not train are multiplied as integers.

    With `auto` they are on a CPU that would otherwise be left with float32, if it has VNNI.
    """
    is_faster = resolve_dtype(dtype) == "float32" and "avx512_vnni" in kernels.cpu_features()
    return dtype == "int8" or (dtype == "auto" and is_faster)


@functools.cache
def matmul_speed(dtype: str, in_int8: bool = False) -> float:
    """The FLOP/s of one device on a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Not ones, which a GPU multiplies faster than real data.
    matrix = jax.numpy.sin(jax.numpy.arange(size * size)).reshape(size, size).astype(dtype)
    kernel = int8.quantise(matrix) if in_int8 else matrix
    product = kernels.jit(functools.partial(times, dtype=dtype), dtype)
    seconds = timeit.repeat(lambda: product(matrix, kernel).block_until_ready(), number=1)
    return 2 * size**3 / min(seconds)
