"""How parameters map to the tensors of a Hugging Face checkpoint, in both directions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from coins_jax.core.errors import UserError
from coins_jax.core.nn.parameters import Params


class Link(NamedTuple):
    """A parameter by its dotted path, and the tensors that lie side by side in it."""

    ours: str
    theirs: Sequence[str]
    transposed: bool = False
    # Where one tensor ends and the next begins.
    edges: Sequence[int] = ()

    @property
    def path(self) -> tuple[str | int, ...]:
        return tuple(int(part) if part.isdigit() else part for part in self.ours.split("."))

    def split(self, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        return zip(self.theirs, np.split(array, self.edges, axis=-1), strict=True)


def linear(
    ours: str, *theirs: str, bias: bool = True, transposed: bool = True, edges: Sequence[int] = ()
) -> Iterator[Link]:
    """PyTorch's `nn.Linear` stores [outputs, inputs], hence `transposed`."""
    yield Link(f"{ours}.kernel", [f"{name}.weight" for name in theirs], transposed, edges)
    if bias:
        yield Link(f"{ours}.bias", [f"{name}.bias" for name in theirs], edges=edges)


def norm(ours: str, theirs: str, *, bias: bool = True) -> Iterator[Link]:
    yield Link(f"{ours}.scale", [f"{theirs}.weight"])
    if bias:
        yield Link(f"{ours}.bias", [f"{theirs}.bias"])


def from_tensors(tensors: Mapping[str, np.ndarray], links: Iterable[Link]) -> Params:
    params = {}
    for link in links:
        for name in set(link.theirs) - tensors.keys():
            raise UserError(f"the model's weights lack {name}; name a complete checkpoint")
        parts = [tensors[name].T if link.transposed else tensors[name] for name in link.theirs]
        joined = np.concatenate(parts, axis=-1, dtype=np.float32) if link.edges else parts[0]
        params[link.path] = joined.astype(np.float32, copy=False)
    return unflatten_dict(params)


def to_tensors(params: Params, links: Iterable[Link]) -> dict[str, np.ndarray]:
    flat = flatten_dict(params)
    return {
        name: part.T if link.transposed else part
        for link in links
        if link.path in flat
        for name, part in link.split(np.asarray(flat[link.path]))
    }
