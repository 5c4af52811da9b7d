"""A model's parameters as the nested dictionary that trainers and checkpoints keep.

A layer says how each parameter is used by the keywords of `Spec`, which it gives to `nnx.Param`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Key

Params = dict[Any, Any]


class Spec(jax.ShapeDtypeStruct):
    """A parameter's shape and use."""

    def __init__(
        self,
        array: jax.ShapeDtypeStruct,
        *,
        tensor_axis: int | None = None,
        frozen: bool = False,
        gives_logits: bool = False,
        **_: Any,
    ):
        super().__init__(array.shape, array.dtype)
        # The dimension that is split over the mesh's tensor axis.
        self.tensor_axis = tensor_axis
        self.frozen, self.gives_logits = frozen, gives_logits


@functools.cache
def _abstract(model: Callable[[Any, nnx.Rngs], nnx.Module], config: Any) -> tuple[Any, nnx.State]:
    return nnx.split(nnx.eval_shape(lambda: model(config, nnx.Rngs(0))))


def shapes[Config](model: Callable[[Config, nnx.Rngs], nnx.Module], config: Config) -> Params:
    """The `Spec` of each parameter."""
    flat = nnx.to_flat_state(_abstract(model, config)[1])
    return unflatten_dict({path: Spec(p.get_value(), **p.get_metadata()) for path, p in flat})


def bind[Config, Module: nnx.Module](
    model: Callable[[Config, nnx.Rngs], Module], config: Config, params: Params
) -> Module:
    """The model that holds `params`."""
    return nnx.merge(_abstract(model, config)[0], params)


def _where(shapes: Params, frozen: bool) -> Params:
    leaves = flatten_dict(shapes).items()
    return unflatten_dict({at: s for at, s in leaves if getattr(s, "frozen", False) == frozen})


def trainable(shapes: Params) -> Params:
    return _where(shapes, frozen=False)


def frozen(shapes: Params) -> Params:
    return _where(shapes, frozen=True)


def select(params: Params, shapes: Params) -> Params:
    """Those of `params` that `shapes` names."""
    flat = flatten_dict(params)
    return unflatten_dict({path: flat[path] for path in flatten_dict(shapes)})


def overlay(base: Params, params: Params) -> Params:
    return unflatten_dict(flatten_dict(base) | flatten_dict(params))


def initialise[Config](
    model: Callable[[Config, nnx.Rngs], nnx.Module],
    config: Config,
    seed: int,
    known: Params | None = None,
    part: Callable[[Params], Params] = trainable,
) -> Params:
    """A `part` of a new model's parameters. Only those not `known` are drawn, and compiled."""
    wanted = part(shapes(model, config))
    lacking = unflatten_dict(
        dict.fromkeys(flatten_dict(wanted).keys() - flatten_dict(known or {}).keys())
    )

    def draw(key: Key[Array, ""]) -> Params:
        return select(nnx.to_pure_dict(nnx.state(model(config, nnx.Rngs(key)))), lacking)

    drawn = jax.jit(draw)(jax.random.key(seed)) if lacking else {}
    return select(overlay(known or {}, drawn), wanted)
