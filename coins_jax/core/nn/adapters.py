"""Low-rank adapters (Hu et al., 2022): a frozen matrix W acts as W + SCALE * down @ up."""

from flax.traverse_util import flatten_dict, unflatten_dict

from coins_jax.core.configs import Adapters
from coins_jax.core.nn.parameters import Params

# LoRA's alpha over its rank.
SCALE = 2
MATRICES = "down", "up"


def merged(params: Params) -> Params:
    """The parameters of the model without adapters that computes the same."""
    flat = flatten_dict(params)
    for layer in [path[:-1] for path in flat if path[-1] == "down"]:
        down, up = (flat.pop((*layer, name)) for name in MATRICES)
        flat[*layer, "kernel"] = flat[*layer, "kernel"] + SCALE * down @ up
    return unflatten_dict(flat)


def boosts(adapters: Adapters) -> dict[str, float]:
    """For `optimizers.boosted`."""
    return dict.fromkeys(MATRICES if adapters.rank else (), adapters.boost)
