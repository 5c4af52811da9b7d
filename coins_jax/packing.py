"""Packs prompts and targets into rows of one shape, and takes the loss on such rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Key

from coins_jax.core.nn.work import Work
from coins_jax.core.training.batching import round_up
from coins_jax.core.training.packing import Packing, assign
from coins_jax.layouts import Tokens, stack, tree
from coins_jax.models.backbone import Backbone


class Pair(NamedTuple):
    prompt: Tokens
    target: Tokens


# Pairs that run together, any start that they share only once.
Example = Sequence[Pair]


class Shape(NamedTuple):
    """Tokens, and the targets among them: what a row can hold, or what an example takes."""

    tokens: int
    targets: int


class Rows(NamedTuple):
    """Packed examples. Zeros are padding throughout."""

    tokens: Int[Array | np.ndarray, "rows tokens"]
    positions: Int[Array | np.ndarray, "rows tokens"]
    example: Int[Array | np.ndarray, "rows tokens"]
    # The first and the last pair of its example that a token belongs to.
    first: Int[Array | np.ndarray, "rows tokens"]
    last: Int[Array | np.ndarray, "rows tokens"]
    # The places whose next token carries loss, that token and its weight.
    places: Int[Array | np.ndarray, "rows targets"]
    labels: Int[Array | np.ndarray, "rows targets"]
    weights: Float[Array | np.ndarray, "rows targets"]

    @property
    def work(self) -> Work:
        return Work(int(np.count_nonzero(self.example)), int(np.count_nonzero(self.weights)))


def _in_order(example: Example) -> tuple[list[Pair], Int[np.ndarray, "pairs length"]]:
    """The pairs and their inputs, sorted so that those with the same start are neighbours."""
    inputs = [np.concatenate([prompt, target[:-1]]) for prompt, target in example]
    order = sorted(range(len(inputs)), key=lambda at: inputs[at].tolist())
    return [example[at] for at in order], stack([inputs[at] for at in order])


def size(example: Example) -> Shape:
    tokens = tree(_in_order(example)[1]).is_node.sum()
    return Shape(int(tokens), sum(len(pair.target) for pair in example))


def best_shape(batches: Sequence[Sequence[Shape]], largest: Shape, devices: int = 1) -> Shape:
    """The shape, `largest` or more, that runs these sample batches fastest on so many devices."""
    tokens, targets = np.sum([size for batch in batches for size in batch], axis=0)

    def cost(shape: Shape) -> float:
        # In tokens of GPT-2 small: attention grows with the row, logits cost 0.45 of a token,
        # and each microbatch adds its gradients to the total.
        row = shape.tokens * (1 + shape.tokens / 1800) + 0.45 * shape.targets + 40
        return row * sum(round_up(len(assign(batch, shape)), devices) for batch in batches)

    narrowest = round_up(largest.tokens, 32)
    candidates = (
        Shape(width, round_up(max(largest.targets, slack * width * targets / tokens), 16))
        for width in range(narrowest, max(narrowest, 768) + 1, 32)
        for slack in (1, 1.15, 1.5)
    )
    return min(candidates, key=cost)


def pack(examples: Sequence[Example], shape: Shape, vocab_size: int) -> Rows:
    """Rows whose weighted loss is the mean over all target tokens of `examples`."""
    parts, places, targets = [], [], []
    for owner, example in enumerate(examples, start=1):
        pairs, inputs = _in_order(example)
        is_node, node, last = tree(inputs)
        first, positions = is_node.nonzero()
        parts.append((inputs[is_node], positions, np.full_like(first, owner), first, last[is_node]))
        spans = zip(node, pairs, strict=True)
        places.append(np.hstack([at[len(p.prompt) - 1 :][: len(p.target)] for at, p in spans]))
        targets.append(np.hstack([pair.target for pair in pairs]))
    sizes = [Shape(len(part[0]), len(each)) for part, each in zip(parts, targets, strict=True)]
    layout = Packing(assign(sizes, shape), [1] * len(sizes), [size.tokens for size in sizes])
    tokens, positions, owners, firsts, lasts = (
        layout.spread([part[field] for part in parts], shape.tokens) for field in range(5)
    )
    labels = layout.spread(targets, shape.targets)
    weight = 1 / max(1, sum(size.targets for size in sizes))
    weights = layout.spread([np.full(len(t), weight) for t in targets], shape.targets, np.float32)
    # On the device, an id past the table would be clamped without a word.
    if (top := max(tokens.max(initial=0), labels.max(initial=0))) >= vocab_size:
        raise ValueError(f"token id {top} is outside the embedding table of {vocab_size} rows")
    at = layout.places(places, shape.targets)
    return Rows(tokens, positions, owners, firsts, lasts, at, labels, weights)


def target_states(
    model: Backbone, rows: Rows, keys: Key[Array, " rows"] | None = None
) -> Float[Array, "rows targets width"]:
    """The final states that predict the targets."""
    example, first, last = map(jnp.asarray, (rows.example, rows.first, rows.last))
    same_example = example[:, :, None] == example[:, None]
    same_pair = first[:, :, None] <= last[:, None]
    mask = same_example & same_pair & jnp.tri(example.shape[1], dtype=bool)
    tokens, positions = jnp.asarray(rows.tokens), jnp.asarray(rows.positions)
    return model(tokens, positions, mask, keys=keys, places=jnp.asarray(rows.places))


def target_nll(
    model: Backbone, rows: Rows, keys: Key[Array, " rows"] | None = None
) -> Float[Array, "rows targets"]:
    """The negative log-likelihood of each target. No other token gets logits."""
    logits = model.logits(target_states(model, rows, keys))
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels)
