"""Can EREC learn from its event vectors? A task whose answers only the graph knows.

Invented verbs lie in groups, with edges within each group. The right choice has a verb of the
premise's group. No verb of the dev or test questions is in a training question or pair.
"""

import itertools
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

import erec_jax
from coins_jax.core.cli import parsing
from coins_jax.core.io import files

GROUPS = 30
# Of each group's verbs, for each split.
VERBS = {"train": 12, "dev": 4, "test": 4}
EDGES_A_VERB = 5
ONSETS, VOWELS, CODAS = "bl br dr fl gl gr kl kr pl pr sk sn tr vl vr zw", "aeiou", "mp nk rk sh sk"


def write_task(folder: Path, questions: Mapping[str, int], seed: int) -> dict[str, str]:
    """So many questions for each split. Returns the files by their key under `data`."""
    rng = random.Random(seed)
    sounds = itertools.product(ONSETS.split(), VOWELS, "dmvz", VOWELS, CODAS.split())
    invented = iter(rng.sample([*map("".join, sounds)], GROUPS * sum(VERBS.values())))
    groups = [
        {split: [*itertools.islice(invented, count)] for split, count in VERBS.items()}
        for _ in range(GROUPS)
    ]

    def question(split: str) -> dict[str, Any]:
        own, other = (group[split] for group in rng.sample(groups, 2))
        premise, right, wrong = (f"They {v}ed." for v in (*rng.sample(own, 2), rng.choice(other)))
        answer = rng.choice([1, 2])
        choices = [right, wrong] if answer == 1 else [wrong, right]
        asks_for = rng.choice(["cause", "effect"])
        return {"premise": premise, "choices": choices, "asks_for": asks_for, "answer": answer}

    records = {split: [question(split) for _ in range(n)] for split, n in questions.items()}
    records["graph"] = [
        {"cause": verb, "effect": other, "count": 1}
        for verbs in ([*itertools.chain(*group.values())] for group in groups)
        for verb in verbs
        for other in rng.sample([each for each in verbs if each != verb], EDGES_A_VERB)
    ]
    # Stage 2 must have some pairs. So few leave the work to fine-tuning.
    records["pairs"] = [
        {"cause": f"They {cause}ed.", "effect": f"They {effect}ed."}
        for cause, effect in (rng.sample(group["train"], 2) for group in groups)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in records.items():
        files.write_lines(folder / f"{name}.jsonl", rows)
    return {name: str(folder / f"{name}.jsonl") for name in records}


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--output", type=parsing.path, required=True, help="a folder")
    parser.add_argument("--preset", default="")
    parser.add_argument("--vectors", nargs="+", default=["deepwalk", "random"])
    parser.add_argument("--no_links", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    erec_jax.tune_process()
    paths = write_task(args.output, {"train": 1500, "dev": 100, "test": 500}, args.seed)
    found = {}
    for algorithm in args.vectors:
        config = erec_jax.get_config(args.preset)
        config.data.update(paths, split="official")
        config.seed, config.embedding.algorithm = args.seed, algorithm
        config.links &= not args.no_links
        results = erec_jax.train(config, args.output / algorithm)
        found[algorithm] = results["test"] | {
            "interval": results["intervals"]["test"]["accuracy"],
            "coverage": results["coverage"]["share"],
        }
    return found


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
