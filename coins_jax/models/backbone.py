"""What a generator's network must offer, and all that the families have in common.

A family is one module with a `BackboneConfig`, a `Backbone` and its block, and one line in
`models.FAMILIES`. Training, cached decoding, adapters, sharding and export then work for it.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Key

from coins_jax.core.nn import adapters, hub_names, int8, parameters
from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.hub_names import Link
from coins_jax.core.nn.layers import MASKED, Dropout, Linear, einsum, project, rematerialised
from coins_jax.core.nn.parameters import Params
from coins_jax.core.parallel.mesh import backend, shard_rows
from coins_jax.core.training.batching import round_up

States = Float[Array, "rows length width"]
Heads = Float[Array, "rows length heads size"]
Positions = Int[Array, "rows length"]
Places = Int[Array, "rows places"]
# Maps (query, key, value) to the attended values. In decoding it also keeps the cache.
Attend = Callable[[Heads, Heads, Heads], Heads]
# The most dropout masks that a block draws, its attention's included.
MASKS_A_BLOCK = 3


@dataclasses.dataclass(frozen=True)
class BackboneConfig(abc.ABC):
    vocab_size: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    inner_width: int = 3072
    window: int = 1024
    epsilon: float = 1e-5
    dropout: float = 0.1
    dtype: str = "float32"
    # Large matrices are multiplied as integers wherever they do not train.
    int8: bool = False
    remat: bool = False
    # The hub's `model_type`.
    family: str = ""
    # Whether the token table also gives the logits.
    tied: bool = True
    # The adapters' rank; 0 trains every weight.
    rank: int = 0
    # The ids of the tokens that the published model lacks.
    added: tuple[int, ...] = ()

    # The hub's class, and what it puts before the names of all tensors but the output table.
    hub_class: ClassVar[str]
    hub_prefix: ClassVar[str]
    # The setting that gives this family its `dropout`.
    dropout_key: ClassVar[str] = "dropout"

    @classmethod
    @abc.abstractmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        """From the content of a config.json."""

    @abc.abstractmethod
    def to_hub(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def links(self) -> Iterator[Link]:
        """The hub's name for each parameter."""

    @property
    @abc.abstractmethod
    def module(self) -> Callable[[Any, nnx.Rngs], "Backbone"]: ...

    @property
    def cache_shape(self) -> tuple[int, int]:
        """The heads of a token's keys in one layer, and their size."""
        return self.heads, self.width // self.heads

    @property
    def cache_dtype(self) -> str:
        """Beside int8's rounding, that of bfloat16 is small."""
        return "bfloat16" if self.int8 and self.width >= int8.NARROWEST else self.dtype

    @property
    def table_rows(self) -> int:
        """The vocabulary, padded so that it shards evenly."""
        return round_up(self.vocab_size, 128)

    @property
    def tables(self) -> tuple[str, ...]:
        """The parameters that have a row for each token. The last gives the logits."""
        return ("token_table",) if self.tied else ("token_table", "output_table")

    @property
    def shapes(self) -> Params:
        return parameters.shapes(self.module, self)

    def bind(self, params: Params) -> "Backbone":
        return parameters.bind(self.module, self, params)

    def random_params(self, seed: int) -> Params:
        """Those that are trained."""
        return parameters.initialise(self.module, self, seed)

    def for_decoding(self, params: Params) -> "Backbone":
        """The model with its matrices ready for many small steps."""
        model = self.bind(jax.tree.map(jnp.asarray, params))
        model.prepare_for_decoding()
        return model

    def from_tensors(self, tensors: Mapping[str, np.ndarray], known: int = 0) -> Params:
        """Parameters from the hub's tensors. Tokens after the `known` ones start at their mean."""
        # A checkpoint saved without its language-modelling head has no prefix.
        tensors = {self.hub_prefix + name: each for name, each in tensors.items()} | dict(tensors)
        params = hub_names.from_tensors(tensors, self.links())
        for name in self.tables:
            table = params[name][: known or self.vocab_size]
            added = np.tile(table.mean(0), (self.table_rows - len(table), 1))
            params[name] = np.concatenate([table, added])
        return params

    def to_tensors(self, params: Params) -> dict[str, np.ndarray]:
        """The hub's tensors, with adapters merged and without the rows that only pad a table."""
        params = adapters.merged(jax.device_get(params))
        for name in self.tables:
            params[name] = np.array(params[name][: self.vocab_size])
            if self.rank:
                params[name][list(self.added)] += params["added_rows"][name]
        return hub_names.to_tensors(params, self.links())

    def boost_added_tokens(self, updates: Params, boost: float) -> Params:
        """`updates` with those of the added tokens' embeddings multiplied by `boost`."""
        if self.rank:
            return updates | {
                "added_rows": jax.tree.map(lambda u: boost * u, updates["added_rows"])
            }
        is_added = jnp.isin(jnp.arange(self.table_rows), jnp.array(self.added, int))[:, None]
        return updates | {n: updates[n] * jnp.where(is_added, boost, 1) for n in self.tables}


class Context(NamedTuple):
    """What a block is given besides its input."""

    positions: Positions
    attend: Attend
    dropout: Dropout
    # If given, the block's output is wanted only there.
    places: Places | None = None


class Backbone(nnx.Module):
    """A decoder-only transformer. A subclass adds its `blocks` and its `final_norm`."""

    # Each maps (states, `Context`) to states.
    blocks: nnx.List
    final_norm: Callable[[States], States]

    def __init__(self, config: BackboneConfig, rngs: nnx.Rngs):
        self.config, self.dtype = config, config.dtype

        def table(gives_logits: bool) -> nnx.Param:
            rows = 0.02 * rngs.normal((config.table_rows, config.width))
            return nnx.Param(rows, tensor_axis=0, frozen=config.rank > 0, gives_logits=gives_logits)

        self.token_table = table(gives_logits=config.tied)
        self.output_table = None if config.tied else table(gives_logits=True)
        # What training adds to the added tokens' rows of each frozen table.
        shape, names = (len(config.added), config.width), config.tables if config.rank else ()
        self.added_rows = nnx.data({name: nnx.Param(jnp.zeros(shape)) for name in names})
        # What `prepare_for_decoding` has taken off every row of the table that gives the logits.
        self.centre: nnx.Param | None = nnx.data(None)
        # That table as it has rounded it to integers, and what it has divided each column by.
        self.rounded_table: nnx.Param | None = nnx.data(None)

    def __call__(
        self,
        tokens: Int[Array, "rows length"],
        positions: Positions,
        mask: Bool[Array, "rows length length"],
        *,
        keys: Key[Array, " rows"] | None = None,
        places: Places | None = None,
    ) -> Float[Array, "rows places width"]:
        """Final states, attending where `mask` is true. Dropout runs only with `keys`.

        With `places`, the last layer computes no others.
        """
        dropout = Dropout(self.config.dropout, keys)
        x = self.embed(tokens, positions, dropout)

        def through(block: Any, layer: Array, x: States, places: Places | None = None) -> States:
            own = dropout.after(MASKS_A_BLOCK * layer)
            attend = functools.partial(attention, mask=mask, dtype=self.dtype, dropout=own)
            return block(x, Context(positions, attend, own, places))

        # Jitted, so that it is traced and differentiated once for all layers.
        run = jax.jit(rematerialised(through, self.config.remat))
        *blocks, last = self.blocks
        if blocks and _scans_layers():
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
            layers = stacked, jnp.arange(len(blocks))
            x, _ = jax.lax.scan(lambda x, layer: (run(*layer, x), None), x, layers)
        else:
            for layer, block in enumerate(blocks):
                x = run(block, layer, x)
        return self.final_norm(run(last, len(blocks), x, places))

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Positions, dropout: Dropout
    ) -> States:
        """The first block's input."""
        return shard_rows(self.token_vectors(tokens))

    def token_vectors(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        vectors = self.token_table[...][tokens].astype(jnp.float32)
        if self.centre is not None and self.config.tied:
            vectors += self.centre[...]
        if self.added_rows:
            is_added = tokens[..., None] == jnp.array(self.config.added, int)
            vectors += (is_added[..., None] * self.added_rows["token_table"][...]).sum(-2)
        return vectors

    def logits(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch table_rows"]:
        """In bfloat16 and int8 they are less a constant, which no softmax sees."""
        config, name = self.config, self.config.tables[-1]
        flat, table = states.reshape(-1, config.width), getattr(self, name)[...]
        if self.rounded_table is not None:
            rounded, spread = self.rounded_table.get_value()
            logits = int8.project(flat * spread, rounded)
        elif self.dtype == "bfloat16" and self.centre is None:
            logits = project(flat, table - _centre(table), self.dtype)
        else:
            logits = project(flat, table, self.dtype)
        if self.added_rows:
            learnt = einsum("nw,aw->na", "float32", flat, self.added_rows[name][...])
            logits = logits.at[:, jnp.array(config.added, int)].add(learnt)
        logits = jnp.where(jnp.arange(config.table_rows) < config.vocab_size, logits, MASKED)
        return shard_rows(logits.reshape(*states.shape[:-1], -1), split=-1)

    def prepare_for_decoding(self) -> None:
        table = getattr(self, name := self.config.tables[-1])[...]
        if self.config.int8 and int8.suits(table.shape):
            self.rounded_table = nnx.Param(_rounded_table(table))
        elif self.dtype == "bfloat16":
            self.centre = nnx.Param(centre := _centre(table))
            setattr(self, name, nnx.Param((table - centre).astype(self.dtype)))
        for _, module in nnx.iter_modules(self):
            if isinstance(module, Linear):
                module.prepare_for_decoding(self.config.int8)

    def with_adapters(self, trained: Params) -> Self:
        """Another model on this one's frozen arrays."""
        other = nnx.clone(self)
        nnx.update(other, trained)
        return other


def _scans_layers() -> bool:
    """A scan compiles one layer for all, but a CPU or a GPU spends much of a step on its copies."""
    return backend() == "tpu"


def _centre(table: Float[Array, "rows width"]) -> Float[Array, " width"]:
    """About the mean row. It puts GPT-2's logits near -100, where bfloat16 has steps of 0.5."""
    return jax.lax.stop_gradient(table[::64].mean(0))


@jax.jit
def _rounded_table(table: Float[Array, "rows width"]) -> tuple[int8.Matrix, Float[Array, " width"]]:
    """GPT-2's final states are huge in the few columns where its table hardly varies."""
    centred = table - _centre(table)
    spread = jnp.maximum(centred[::64].std(0), 1e-6)
    return int8.quantise((centred / spread).T), spread
