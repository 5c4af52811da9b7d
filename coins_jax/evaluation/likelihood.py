"""How likely a GPT-2 finds each story's gold sentences."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from coins_jax import gpt2, packing
from coins_jax.core.passes import map_rows
from coins_jax.gpt2 import GPT2Config
from coins_jax.packing import Example, Rows
from coins_jax.run import Run
from coins_jax.training import pack_for_scoring


def likelihoods(
    run: Run, params: PyTree, stories: Sequence[Sequence[Example]]
) -> Float[np.ndarray, "stories 2"]:
    rows = pack_for_scoring([example for story in stories for example in story], run.config)
    nll = map_rows(functools.partial(_target_nll, run.config), params, rows, run.hardware)
    return story_totals(nll, rows, stories)


@functools.partial(jax.jit, static_argnums=0)
def _target_nll(config: GPT2Config, params: PyTree, rows: Rows) -> Float[Array, "rows targets"]:
    return packing.target_nll(gpt2.bind(config, params), rows)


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
