"""This machine's default precision, and its speed."""

import functools
import timeit

import jax

from coins_jax.core.configs import Dtype
from coins_jax.core.nn import kernels
from coins_jax.core.nn.layers import einsum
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
def matmul_speed(dtype: str) -> float:
    """The FLOP/s of one device on a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Not ones, which a GPU multiplies faster than real data.
    matrix = jax.numpy.sin(jax.numpy.arange(size * size)).reshape(size, size).astype(dtype)
    square = kernels.jit(lambda x: einsum("ij,jk->ik", dtype, x, x), dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1))
