"""Held-out loss under the default batch and under `:large_batch`, on the same data.

The models are small so that two cores can take enough large steps.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import coins_jax
import erec_jax
from coins_jax.core.io import files
from coins_jax.core.reporting.statistics import Counts, paired_bootstrap
from erec_jax.data.questions import read_questions


def coins(preset: str, data: Path, workdir: Path, seed: int) -> list[list[float]]:
    """Each held-out story's nats and tokens, after the last stage's settings on plain stories."""
    config = coins_jax.get_config(preset, method="gpt2")
    config.model, config.seed = "distilbert/distilgpt2", seed
    stories = data / "rocstories_full"
    config.data.update(train=str(stories / "train.csv"), test=str(stories / "dev.csv"))
    config.data.update(max_train=4096, max_dev=64, max_test=500)
    if not preset:
        config.training.warmup = 0.0
    config.limits.update(beam=1, sentence=2)  # What it writes is not read.
    coins_jax.train(config, workdir, reuse=True)
    return files.read_json(workdir / "metrics/counts.json")["test"]["counts"]["ppl"]


def erec(preset: str, data: Path, workdir: Path, seed: int) -> list[list[float]]:
    """Each held-out question's nats, after the intermediate stage's settings on e-CARE."""
    config = erec_jax.get_config(preset, method="bert")
    config.model, config.seed = "sentence-transformers/all-MiniLM-L6-v2", seed
    config.data.update(train=str(data / "ecare/train.jsonl"), test=str(data / "ecare/dev.jsonl"))
    config.copa.update(config.intermediate.to_dict() | {"held_out": 0.02, "dev_every": 0})
    erec_jax.train(config, workdir, reuse=True)
    questions = read_questions(str(workdir / "test.jsonl"), "copa")
    pairs = zip(files.read_json_lines(workdir / "predictions.jsonl"), questions, strict=True)
    return [[-log_softmax(found["scores"])[question.answer], 1] for found, question in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=("coins", "erec"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--workdir", type=Path, default="runs/large_batch")
    args = parser.parse_args()
    coins_jax.tune_process()
    os.environ["COINS_JAX_JUDGE"] = "0"
    run, data = {"coins": coins, "erec": erec}[args.system], Path(os.environ["COINS_JAX_DATA"])

    def losses(preset: str, seed: int) -> Counts:
        folder = args.workdir / args.system / f"{preset or 'default'}{seed}"
        rows = np.array(run(preset, data, folder, seed))
        print(f"{folder.name}: {np.divide(*rows.sum(0)):.4f} nats on {len(rows)} items", flush=True)
        return Counts(list(map(str, range(len(rows)))), rows)

    large, default = ([losses(p, seed) for seed in range(args.seeds)] for p in ("large_batch", ""))
    value, (low, high), _ = paired_bootstrap(large, default, lambda sums: sums[0] / sums[1])
    print(f"large_batch less default: {value:+.4f} ({low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    main()
