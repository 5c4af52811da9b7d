"""What bfloat16 costs in quality, against float32. docs/performance.md gives the method."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import decoding
import numpy as np
from etils import epath
from inputs import Inputs

from coins_jax import methods
from coins_jax.core import process
from coins_jax.core.cli import parsing
from coins_jax.core.reporting.statistics import bootstrap
from coins_jax.evaluation import metrics
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.pipeline import evaluation

DTYPES = "bfloat16", "float32"
STORIES, STEPS = 200, 100


def beam(inputs: Inputs) -> dict[str, Any]:
    narrow, exact = (
        decoding.beam(dataclasses.replace(inputs, changes={"dtype": dtype})).ours(1)
        for dtype in DTYPES
    )
    return {"same": sum(map(list.__eq__, narrow, exact)), "of": len(exact)}


def bleu(inputs: Inputs) -> dict[str, Any]:
    stories, texts = inputs.stories[:STORIES], []
    for dtype in DTYPES:
        method = methods.load(inputs.trained, dtype=dtype)
        found = evaluation.generate(method, stories, epath.Path(inputs.scratch, dtype))
        texts.append([" ".join(completion["generated"]) for completion in found])
    gold = [" ".join(story.gold) for story in stories]
    counts = np.hstack([metrics.overlap_counts("nsc", each, gold) for each in texts])

    def scores(sums: Sequence[float]) -> dict[str, float]:
        narrow, exact = (
            metrics.scorer(metrics.TEXT)(half)["bleu1"] for half in np.reshape(sums, (2, -1))
        )
        return {"bfloat16": narrow, "float32": exact, "difference": narrow - exact}

    same, interval = sum(map(str.__eq__, *texts)), bootstrap(counts, scores)["difference"]
    return {"same": same, "of": STORIES, **scores(counts.sum(0)), "interval": interval}


def loss(inputs: Inputs) -> dict[str, Any]:
    """Plain GPT-2's mean training loss over the last ten steps, under the same dropout masks."""
    found = {}
    for dtype in DTYPES:
        method, params = dataclasses.replace(inputs, changes={"dtype": dtype}).coins()
        stories = inputs.stories[: STEPS * method.settings.training.batch_size]
        plain = PlainGPT2(method.settings, method.sequencer, method.backbones)
        items = [{"model": [[plain.pair(story)]]} for story in stories]
        trainer = method.backbones.trainer(items, items[:1], method.settings.training, 0)
        state, losses = trainer.start({"model": params}), []
        for step in range(STEPS):
            state, taken = trainer.advance(state, step)
            losses.append(float(taken["model"]))
        found[dtype] = np.mean(losses[-10:])
    return found


def main() -> None:
    checks = {check.__name__: check for check in (beam, bleu, loss)}
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    parser.add_argument(
        "--model", type=parsing.path, default="runs/coins", help="a trained workdir"
    )
    args = parser.parse_args()
    process.take_over()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [args.only] if args.only else checks:
            print(json.dumps({name: checks[name](Inputs(Path(scratch), args.model))}), flush=True)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
