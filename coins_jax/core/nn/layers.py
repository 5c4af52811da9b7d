"""Building blocks for mixed precision: float32 parameters and sums, narrower matrix inputs."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, Key, PyTree, UInt32

from coins_jax.core.mesh import backend, keep_rows

# Finite, so that a query with no key to attend to gives no NaN.
MASKED = -1e30

Config = TypeVar("Config")
Output = TypeVar("Output")
Module = TypeVar("Module", bound=nnx.Module)


def contract(
    spec: str, dtype: str, a: Float[Array, "..."], b: Float[Array, "..."], *, narrow: bool = False
) -> Float[Array, "..."]:
    """An einsum with `dtype` inputs and a float32 result, in the backward pass too.

    With `narrow`, the result and the gradient of `a` are rounded to `dtype` on their way to memory.
    """
    is_batched = set.intersection(*map(set, re.split(",|->", spec)))
    # XLA lacks CPU kernels for some batched bfloat16 products, and these are a small share.
    return _contract(spec, "float32" if is_batched and backend() == "cpu" else dtype, narrow, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _contract(
    spec: str, dtype: str, narrow: bool, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    return jnp.einsum(
        spec,
        a.astype(dtype),
        b.astype(dtype),
        preferred_element_type=dtype if narrow else jnp.float32,
        # Accelerators round float32 inputs unless told not to.
        precision="highest" if dtype == "float32" else None,
    ).astype(jnp.float32)


def _contract_forward(
    spec: str, dtype: str, narrow: bool, a: Float[Array, "..."], b: Float[Array, "..."]
) -> tuple[Array, tuple[Array, Array]]:
    inputs = a.astype(dtype), b.astype(dtype)
    return _contract(spec, dtype, narrow, *inputs), inputs


def _contract_backward(
    spec: str, dtype: str, narrow: bool, inputs: tuple[Array, Array], cotangent: Float[Array, "..."]
) -> tuple[Array, Array]:
    # Left to autodiff, the float32 cotangent would widen both of these products.
    left, right, out = spec.replace("->", ",").split(",")
    a, b = inputs
    of_a = _contract(f"{out},{right}->{left}", dtype, narrow, cotangent, b)
    if backend() == "cpu" and dtype == "bfloat16" and len(left) == len(right) == 2:
        return of_a, _outer_sum(*((a, cotangent) if right[0] in left else (cotangent, a)))
    return of_a, _contract(f"{left},{out}->{right}", dtype, False, a, cotangent)


def _outer_sum(a: Float[Array, "n i"], b: Float[Array, "n o"]) -> Float[Array, "i o"]:
    # JAX 0.10 widens a product over both first axes to float32, which takes twice as long. The
    # barrier and the extra axis keep XLA from folding this transposition back into it.
    turned = jax.lax.optimization_barrier(a.astype("bfloat16").T[None])[0]
    return _contract("in,no->io", "bfloat16", False, turned, b)


_contract.defvjp(_contract_forward, _contract_backward)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips each output bit half the time."""
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


class Dropout:
    """Dropout for one forward pass, off without `keys`.

    Each row has its own key, so masks do not depend on how rows are spread over devices and passes.
    They are hashes of the element's index, which fuse into the surrounding arithmetic; threefry
    runs as a loop of its own on CPUs, at 7 ns an element.
    """

    def __init__(self, rate: float = 0.0, keys: Key[Array, " rows"] | None = None):
        self.rate, self.calls = rate, 0
        self.seeds = None if keys is None or not rate else jax.vmap(jax.random.bits)(keys)

    def __call__(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        if self.seeds is None:
            return x
        # Counted, not chained: LLVM takes exponential time over a long chain of hashes.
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
        return jax.lax.optimization_barrier(contract("oi,ni->on", dtype, matrix, x)).T
    return contract("ni,oi->no", dtype, x, matrix)


class Linear(nnx.Module):
    """With `splits`, its outputs stay spread over the tensor axis."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        dtype: str,
        rngs: nnx.Rngs,
        *,
        splits: bool = False,
        bias: bool = True,
        scale: float = 0.02,
    ):
        self.dtype, self.splits = dtype, splits
        self.transposed = self.decodes = False
        self.kernel = nnx.Param(scale * rngs.normal((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        flat, kernel = x.reshape(-1, x.shape[-1]), self.kernel[...]
        if self.transposed:
            y = project(flat, kernel, self.dtype)
        else:
            # An accelerator's long passes wait on memory; a CPU is slower with narrow results.
            narrow = backend() != "cpu" and not self.decodes
            y = contract("ni,io->no", self.dtype, flat, kernel, narrow=narrow)
        y = (y if self.bias is None else y + self.bias[...]).reshape(*x.shape[:-1], -1)
        return keep_rows(y, split=-1 if self.splits else None)

    def prepare_for_decoding(self) -> None:
        """Stores the kernel once in the type and layout that each decoding step would want."""
        kernel = self.kernel[...].astype(self.dtype)
        # A CPU reads [outputs, inputs] the faster, in either type.
        self.transposed, self.decodes = backend() == "cpu", True
        self.kernel = nnx.Param(kernel.T if self.transposed else kernel)


def narrowed(params: PyTree, dtype: str) -> PyTree:
    """With its kernels rounded once, for inference, in which each pass would round them anew."""
    return jax.tree.map_with_path(
        lambda path, array: array.astype(dtype) if path[-1].key == "kernel" else array, params
    )


def at_places(array: Array, places: Int[Array | np.ndarray, "rows places"]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(array, places)


def rematerialised(layer: Callable[..., Output], wanted: bool) -> Callable[..., Output]:
    """The layer, which if `wanted` keeps only its inputs for the backward pass and runs again."""
    return jax.checkpoint(layer) if wanted else layer


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float):
        self.epsilon = epsilon
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        # JAX 0.10 sums products ten times slower under a leading axis of one.
        rows = x[0] if x.shape[:-1][:1] == (1,) else x
        centred = rows - rows.mean(-1, keepdims=True)
        normal = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self.epsilon)
        return (normal * self.scale[...] + self.bias[...]).reshape(x.shape)


def random_params(
    model: Callable[[Config, nnx.Rngs], nnx.Module], config: Config, seed: int
) -> dict[str, Any]:
    """A new model's parameters, as the nested dictionary that trainers and checkpoints keep."""

    def create(key: Key[Array, ""]) -> dict[str, Any]:
        return nnx.to_pure_dict(nnx.state(model(config, nnx.Rngs(key))))

    return jax.jit(create)(jax.random.key(seed))


@functools.cache
def _outline(model: Callable[[Any, nnx.Rngs], nnx.Module], config: Any) -> tuple[Any, nnx.State]:
    """A model's structure, and the shapes of its parameters."""
    return nnx.split(nnx.eval_shape(lambda: model(config, nnx.Rngs(0))))


def shapes(model: Callable[[Config, nnx.Rngs], nnx.Module], config: Config) -> dict[str, Any]:
    return nnx.to_pure_dict(_outline(model, config)[1])


def bind(
    model: Callable[[Config, nnx.Rngs], Module], config: Config, params: dict[str, Any]
) -> Module:
    """The model that holds `params`."""
    return nnx.merge(_outline(model, config)[0], params)
