"""Building blocks for mixed precision: float32 parameters and sums, narrower matrix inputs."""

import copy
import functools
import math
import re
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, Key, UInt32

from coins_jax.core.nn import adapters, int8, stacks
from coins_jax.core.nn.kernels import on_amx
from coins_jax.core.nn.parameters import Params
from coins_jax.core.parallel.mesh import backend, shard_rows

# Finite, so that a query with no key to attend to gives no NaN.
MASKED = -1e30


def einsum(
    spec: str, dtype: str, a: Float[Array, "..."], b: Float[Array, "..."], *, narrow: bool = False
) -> Float[Array, "..."]:
    """An einsum with `dtype` inputs and a float32 result, in the backward pass too.

    With `narrow`, the result and the gradient of `a` are rounded to `dtype` on their way to memory.
    On Intel's matrix units every result is, since only then does XLA use them.
    """
    is_batched = set.intersection(*map(set, re.split(",|->", spec)))
    # XLA lacks CPU kernels for some batched bfloat16 products, and these are a small share.
    return _einsum(spec, "float32" if is_batched and backend() == "cpu" else dtype, narrow, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _einsum(
    spec: str, dtype: str, narrow: bool, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    return jnp.einsum(
        spec,
        a.astype(dtype),
        b.astype(dtype),
        preferred_element_type=dtype if narrow or on_amx.value else jnp.float32,
        # Accelerators round float32 inputs unless told not to.
        precision="highest" if dtype == "float32" else None,
    ).astype(jnp.float32)


def _einsum_forward(
    spec: str, dtype: str, narrow: bool, a: Float[Array, "..."], b: Float[Array, "..."]
) -> tuple[Array, tuple[Array, Array]]:
    inputs = a.astype(dtype), b.astype(dtype)
    return _einsum(spec, dtype, narrow, *inputs), inputs


def _einsum_backward(
    spec: str, dtype: str, narrow: bool, inputs: tuple[Array, Array], cotangent: Float[Array, "..."]
) -> tuple[Array, Array]:
    # Left to autodiff, the float32 cotangent would widen both of these products.
    left, right, out = spec.replace("->", ",").split(",")
    a, b = inputs
    of_a = _einsum(f"{out},{right}->{left}", dtype, narrow, cotangent, b)
    if backend() == "cpu" and dtype == "bfloat16" and len(left) == len(right) == 2:
        return of_a, _outer_sum(*((a, cotangent) if right[0] in left else (cotangent, a)))
    return of_a, _einsum(f"{left},{out}->{right}", dtype, False, a, cotangent)


def _outer_sum(a: Float[Array, "n i"], b: Float[Array, "n o"]) -> Float[Array, "i o"]:
    # XLA's CPU kernels are slower on a product over both first axes than on this one. The
    # barrier and the extra axis keep XLA from folding this transposition back into it.
    turned = jax.lax.optimization_barrier(a.astype("bfloat16").T[None])[0]
    return _einsum("in,no->io", "bfloat16", False, turned, b)


_einsum.defvjp(_einsum_forward, _einsum_backward)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips each output bit half the time."""
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


class Dropout:
    """Dropout for one forward pass, off without `keys`.

    Each row has its own key, so masks do not depend on how rows are spread over devices.
    They are hashes of the element's index, which fuse into the surrounding arithmetic; threefry
    runs as a loop of its own on CPUs, at 7 ns an element.
    """

    def __init__(self, rate: float = 0.0, keys: Key[Array, " rows"] | None = None):
        self.rate, self.calls = rate, 0
        self.seeds = None if keys is None or not rate else jax.vmap(jax.random.bits)(keys)

    def after(self, calls: int | Int[Array, ""]) -> Self:
        """A copy that draws the masks which this one would draw after so many more calls."""
        later = copy.copy(self)
        later.seeds = None if self.seeds is None else self.seeds + jnp.uint32(calls)
        return later

    def __call__(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        if self.seeds is None:
            return x
        # Each call hashes its own number. Hashing the last call's seed instead would make a long
        # chain, which takes LLVM exponential time to compile.
        self.calls += 1
        seeds = _scramble(self.seeds + self.calls)
        index = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
        bits = _scramble(_scramble(index) + seeds.reshape(-1, *[1] * index.ndim))
        return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x / (1 - self.rate), 0)


def _streams_weights(dtype: str) -> bool:
    """Whether few tokens run faster with the weights first and stored [outputs, inputs].

    XLA's float32 CPU kernels gain 40% by it at 40 tokens; its bfloat16 kernels lose.
    """
    return dtype == "float32" and backend() == "cpu"


def project(
    x: Float[Array, "tokens inputs"], matrix: Float[Array, "outputs inputs"], dtype: str
) -> Float[Array, "tokens outputs"]:
    if len(x) <= 80 and _streams_weights(dtype):
        # Without the barrier XLA would swap the operands back.
        return jax.lax.optimization_barrier(einsum("oi,ni->on", dtype, matrix, x)).T
    # XLA keeps small products from oneDNN, and would widen the whole matrix for them. AMX
    # multiplies 16 rows at a time anyway.
    filled = jnp.pad(x, [(0, max(0, 16 - len(x))), (0, 0)]) if on_amx.value else x
    return einsum("ni,oi->no", dtype, filled, matrix)[: len(x)]


def times(
    x: Float[Array, "tokens inputs"],
    kernel: Float[Array, "inputs outputs"] | int8.Matrix,
    dtype: str,
    *,
    narrow: bool = False,
) -> Float[Array, "tokens outputs"]:
    """For a kernel in any form that `cast_kernels` gives."""
    if isinstance(kernel, int8.Matrix):
        return int8.project(x, kernel)
    return stacks.use(kernel, functools.partial(einsum, "ni,io->no", dtype, x, narrow=narrow))


class Linear(nnx.Module):
    """With a `rank`, it is frozen under a low-rank adapter.

    `split` is the side that is spread over the tensor axis. A pair of layers that splits first its
    outputs and then its inputs needs only one sum over that axis (Shoeybi et al., 2019).
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        dtype: str,
        rngs: nnx.Rngs,
        *,
        split: Literal["inputs", "outputs"] | None = None,
        bias: bool = True,
        scale: float = 0.02,
        rank: int = 0,
    ):
        self.dtype, self.output_axis = dtype, -1 if split == "outputs" else None
        self.transposed = self.decodes = False
        param = functools.partial(nnx.Param, frozen=rank > 0, tensor_axis=self.output_axis)
        kernel = scale * rngs.normal((inputs, outputs))
        self.kernel = param(kernel, tensor_axis=0) if split == "inputs" else param(kernel)
        self.bias = param(jnp.zeros(outputs)) if bias else None
        # `up` is zero, so that the layer starts as it was.
        self.down = nnx.Param(rngs.normal((inputs, rank)) / math.sqrt(3 * inputs)) if rank else None
        self.up = param(jnp.zeros((rank, outputs)), frozen=False) if rank else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        flat, kernel = x.reshape(-1, x.shape[-1]), self.kernel.get_value()
        if self.decodes and self.down is not None and backend() == "cpu":
            # Or XLA would compute it once for the kernel and again for the adapter.
            flat = jax.lax.optimization_barrier(flat)
        if self.transposed:
            y = stacks.use(kernel, lambda matrix: project(flat, matrix, self.dtype))
        else:
            # An accelerator's long rows wait on memory; a CPU is slower with narrow results.
            narrow = backend() != "cpu" and not self.decodes
            y = times(flat, kernel, self.dtype, narrow=narrow)
        if self.down is not None and self.up is not None:
            low = einsum("ni,io->no", self.dtype, flat, self.down[...])
            y += einsum("ni,io->no", self.dtype, adapters.SCALE * low, self.up[...])
        y = (y if self.bias is None else y + self.bias[...]).reshape(*x.shape[:-1], -1)
        return shard_rows(y, split=self.output_axis)

    def prepare_for_decoding(self, in_int8: bool) -> None:
        """Stores the kernel once in the type and layout that each decoding step would want."""
        kernel = _narrowed(self.kernel[...], self.dtype, in_int8)
        # A CPU reads [outputs, inputs] the faster, in either type.
        self.transposed = backend() == "cpu" and not isinstance(kernel, int8.Matrix)
        self.kernel, self.decodes = nnx.Param(kernel.T if self.transposed else kernel), True


def _narrowed(kernel: Any, dtype: str, in_int8: bool, backward: bool = False) -> Any:
    if isinstance(kernel, int8.Matrix):
        return kernel
    if in_int8 and int8.suits(kernel.shape):
        return int8.quantise(kernel, backward)
    return kernel.astype(dtype)


def cast_kernels(params: Params, dtype: str, in_int8: bool, *, backward: bool = False) -> Params:
    """With its kernels rounded once, which each call of the model would otherwise do anew.

    `backward` is for those that training will pass gradients through.
    """

    def cast(path: tuple[str, ...], array: Any) -> Any:
        return _narrowed(array, dtype, in_int8, backward) if path[-1] == "kernel" else array

    return unflatten_dict({path: cast(path, each) for path, each in flatten_dict(params).items()})


def at_places(array: Array, places: Int[Array | np.ndarray, "rows places"]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(array, places)


def rematerialised[Output](layer: Callable[..., Output], wanted: bool) -> Callable[..., Output]:
    """The layer, which if `wanted` keeps only its inputs for the backward pass and runs again."""
    return jax.checkpoint(layer) if wanted else layer


def _unit_rms(x: Float[Array, "*batch width"], epsilon: float) -> Float[Array, "*batch width"]:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, *, frozen: bool = False):
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(width), frozen=frozen)
        self.bias = nnx.Param(jnp.zeros(width), frozen=frozen)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        normal = _unit_rms(x - x.mean(-1, keepdims=True), self.epsilon)
        return normal * self.scale[...] + self.bias[...]


class RMSNorm(nnx.Module):
    """Zhang and Sennrich (2019)."""

    def __init__(self, width: int, epsilon: float, *, frozen: bool = False):
        self.epsilon, self.scale = epsilon, nnx.Param(jnp.ones(width), frozen=frozen)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return _unit_rms(x, self.epsilon) * self.scale[...]
