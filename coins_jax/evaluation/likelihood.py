"""How likely a backbone finds each story's gold sentences."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, PyTree

from coins_jax import packing
from coins_jax.core.nn import kernels
from coins_jax.core.parallel.microbatches import Hardware, map_rows
from coins_jax.models.backbone import BackboneConfig
from coins_jax.packing import Example, Rows
from coins_jax.training import pack_for_scoring


def likelihoods(
    config: BackboneConfig, hardware: Hardware, params: PyTree, stories: Sequence[Sequence[Example]]
) -> Float[np.ndarray, "stories 2"]:
    rows = pack_for_scoring([example for story in stories for example in story], config)
    nll = map_rows(functools.partial(_target_nll, config), params, rows, hardware)
    return story_totals(nll, rows, stories)


@functools.partial(kernels.jit, static_argnums=0)
def _target_nll(config: BackboneConfig, params: PyTree, rows: Rows) -> Float[Array, "rows targets"]:
    return packing.target_nll(config.bind(params), rows)


def story_totals(
    nll: Float[np.ndarray, "rows targets"], rows: Rows, stories: Sequence[Sequence[Example]]
) -> Float[np.ndarray, "stories 2"]:
    """Each story's summed NLL and its token count.

    Every `[END]` adds to the NLL but only one a story is counted, so that systems that write
    sentence by sentence and all at once share a denominator.
    """
    story_of = np.repeat(np.arange(len(stories)), [len(examples) for examples in stories])
    real = np.nonzero(rows.weights)
    owners = story_of[rows.example[real[0], rows.places[real]] - 1]
    counts = np.bincount(owners) - np.bincount(story_of) + 1
    return np.stack([np.bincount(owners, nll[real]), counts], axis=1)
