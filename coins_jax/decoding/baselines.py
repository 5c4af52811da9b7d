"""GRF and the recurrent networks behind the beam search."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from coins_jax.core.nn import kernels
from coins_jax.core.parallel.mesh import on_each_device
from coins_jax.decoding import generate
from coins_jax.decoding.beam import Constraints, Decoder, Repeats, Strategy, beam_search
from coins_jax.inputs.concepts import Subgraph
from coins_jax.inputs.lexicon import END, START, UNKNOWN
from coins_jax.layouts import PAD, Markers
from coins_jax.models.backbone import Backbone
from coins_jax.models.grf import Reasoner, log_probabilities
from coins_jax.models.recurrent import Context, State, Writer


@functools.partial(kernels.jit, static_argnames=("marks", "limit", "beam", "gamma", "penalty"))
def write_with_graph(
    model: Backbone,
    reasoner: Reasoner,
    prompts: Int[Array, "rows length"],
    graphs: Subgraph,
    marks: Markers,
    *,
    limit: int,
    beam: int,
    gamma: float,
    penalty: float = 0,
) -> Int[Array, "rows limit"]:
    """The best continuation of each prompt, without `[END]`."""

    def search(models: tuple[Backbone, Reasoner], inputs: tuple[Array, Subgraph]) -> Array:
        (model, reasoner), (prompts, graphs) = models, inputs
        encoded = reasoner.encode(model, graphs)

        def head(rows: Int[Array, " tile"], states: Float[Array, "tile beam width"]) -> Array:
            part = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), encoded)
            reasoning = reasoner(states, part, gamma)
            return log_probabilities(model.logits(states), reasoning, part.graph.tokens)

        found = generate(
            model, prompts, marks, limit=limit, beam=beam, rules=False, head=head, penalty=penalty
        )
        return found.best(marks.end)

    return on_each_device(search, (model, reasoner), (prompts, graphs))


@functools.partial(kernels.jit, static_argnames=("limit", "beam", "penalty"))
def write_ending(
    model: Writer, context: Context, *, limit: int, beam: int, penalty: float = 0
) -> Int[Array, "rows limit"]:
    """The best ending of each story, without the end token."""

    def search(model: Writer, context: Context) -> Array:
        state, memory, _ = model.read(context)

        def step(rows: Array, _: Array, words: Array, state: State, cache: None) -> PyTree:
            part = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), memory)
            state = jax.vmap(functools.partial(model.step, part), 1, 1)(state, words)
            return jax.nn.log_softmax(model.logits(state.output)), state, cache

        active = context.words[:, 0, 0] != PAD
        banned = jnp.isin(jnp.arange(model.config.words), jnp.array([UNKNOWN, START]))
        first = jnp.full(len(active), START)
        repeats = (
            Repeats(jnp.reshape(context.words, (len(active), -1)), penalty) if penalty else None
        )
        constraints = Constraints(END, limit, banned, repeats)
        return beam_search(Decoder(step, first, active, state), constraints, Strategy(beam)).best(
            END
        )

    return on_each_device(search, model, context)
