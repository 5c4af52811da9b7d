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
from coins_jax.layouts import Tokens
from coins_jax.models.backbone import Backbone


class Pair(NamedTuple):
    prompt: Tokens
    target: Tokens


# Pairs that run together, the start that their prompts share only once.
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
    # Which pair of its example a token belongs to, from 1; 0 for the start they share.
    branch: Int[Array | np.ndarray, "rows tokens"]
    # The places whose next token carries loss, that token and its weight.
    places: Int[Array | np.ndarray, "rows targets"]
    labels: Int[Array | np.ndarray, "rows targets"]
    weights: Float[Array | np.ndarray, "rows targets"]

    @property
    def work(self) -> Work:
        return Work(int(np.count_nonzero(self.example)), int(np.count_nonzero(self.weights)))


def _shared(example: Example) -> int:
    # A prompt keeps its last token, whose output predicts the first target.
    most = min(len(pair.prompt) for pair in example) - 1
    starts = np.stack([pair.prompt[:most] for pair in example])
    return int((starts == starts[0]).all(0).cumprod().sum())


def size(example: Example) -> Shape:
    inputs = sum(len(prompt) + len(target) - 1 for prompt, target in example)
    saved = _shared(example) * (len(example) - 1)
    return Shape(inputs - saved, sum(len(pair.target) for pair in example))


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
    sizes, parts = [size(example) for example in examples], []
    for owner, example in enumerate(examples, start=1):
        shared = _shared(example)
        for number, (prompt, target) in enumerate(example, start=1):
            inputs = np.concatenate([prompt, target[:-1]])
            own = np.arange(0 if number == 1 else shared, len(inputs))
            branch = np.where(own < shared, 0, number)
            parts.append((inputs[own], own, np.full(len(own), owner), branch))
    targets, lengths = [p.target for each in examples for p in each], [len(p[0]) for p in parts]
    layout = Packing(assign(sizes, shape), list(map(len, examples)), lengths)
    tokens, positions, owners, branches = (
        layout.spread([part[field] for part in parts], shape.tokens) for field in range(4)
    )
    last = [np.arange(end - len(target), end) for end, target in zip(lengths, targets, strict=True)]
    places, labels = layout.places(last, shape.targets), layout.spread(targets, shape.targets)
    weight = 1 / max(1, sum(size.targets for size in sizes))
    weights = layout.spread([np.full(len(t), weight) for t in targets], shape.targets, np.float32)
    # On the device, an id past the table would be clamped without a word.
    if (top := max(tokens.max(initial=0), labels.max(initial=0))) >= vocab_size:
        raise ValueError(f"token id {top} is outside the embedding table of {vocab_size} rows")
    return Rows(tokens, positions, owners, branches, places, labels, weights)


def target_states(
    model: Backbone, rows: Rows, keys: Key[Array, " rows"] | None = None
) -> Float[Array, "rows targets width"]:
    """The final states that predict the targets."""
    example, branch = jnp.asarray(rows.example), jnp.asarray(rows.branch)
    same_example = example[:, :, None] == example[:, None]
    same_branch = (branch[:, :, None] == branch[:, None]) | (branch[:, None] == 0)
    mask = same_example & same_branch & jnp.tri(example.shape[1], dtype=bool)
    tokens, positions = jnp.asarray(rows.tokens), jnp.asarray(rows.positions)
    return model(tokens, positions, mask, keys=keys, places=jnp.asarray(rows.places))


def target_nll(
    model: Backbone, rows: Rows, keys: Key[Array, " rows"] | None = None
) -> Float[Array, "rows targets"]:
    """The negative log-likelihood of each target. No other token gets logits."""
    logits = model.logits(target_states(model, rows, keys))
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels)
