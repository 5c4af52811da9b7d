"""How much arithmetic a batch is worth: its real tokens' products with weights, and no padding."""

from typing import NamedTuple

import jax

from coins_jax.core.nn import adapters, parameters
from coins_jax.core.nn.parameters import Params

# A backward pass costs two forward ones.
TRAINING_COST = 3


def training_cost(rank: int) -> int:
    """In forward passes. Under adapters, the large matrices need no gradient of their own."""
    return TRAINING_COST - bool(rank)


class Work(NamedTuple):
    tokens: int
    # The tokens that get logits over the vocabulary.
    targets: int = 0

    def forward_flops(self, shapes: Params) -> float:
        def uses(name: str, spec: jax.ShapeDtypeStruct) -> int:
            if getattr(spec, "gives_logits", False):
                return self.targets
            return self.tokens if name in ("kernel", *adapters.MATRICES) else 0

        leaves = jax.tree.leaves_with_path(shapes)
        return 2.0 * sum(spec.size * uses(path[-1].key, spec) for path, spec in leaves)

    def training_flops(self, shapes: Params) -> float:
        """A frozen matrix needs no gradient of its own."""
        spared = self.forward_flops(parameters.frozen(shapes))
        return TRAINING_COST * self.forward_flops(shapes) - spared
