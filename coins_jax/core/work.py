"""How much arithmetic a batch is worth: its real tokens' products with weights, and no padding."""

from typing import NamedTuple

import jax
from jaxtyping import PyTree


class Work(NamedTuple):
    tokens: int
    # The tokens that get logits over the vocabulary.
    targets: int = 0

    def forward_flops(self, params: PyTree) -> float:
        per_weight = {"kernel": self.tokens, "token_table": self.targets}
        leaves = jax.tree.leaves_with_path(params)
        return 2.0 * sum(array.size * per_weight.get(path[-1].key, 0) for path, array in leaves)

    def training_flops(self, params: PyTree) -> float:
        """A backward pass costs two forward ones."""
        return 3 * self.forward_flops(params)
