"""Completions and scores for people to read."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.cli.terminal import inert
from coins_jax.core.io import files
from coins_jax.core.workflow.stages import PREDICTIONS
from coins_jax.data.records import RELATIONS
from coins_jax.evaluation.sections import LABELS, how_to_judge
from coins_jax.methods.base import Completion

OWN_STORY = {
    "nsc": "Ann baked a cake. It smelled good. [MASK] Everyone asked for more.",
    "seg": "Ann baked a cake. It smelled good. She took it to work. She cut it up. [MASK:1]",
}


def show_results(results: Mapping[str, Any], workdir: Path) -> None:
    run = results["run"]
    print(*map(describe, files.read_json_lines(workdir / PREDICTIONS)[:3]), sep="", end="")
    source = " of the bundled sample" if results["data"]["bundled_sample"] else ""
    print(f"Scores on {results['outputs']['stories']:,} test stories{source}, with 95% intervals:")
    labels = {"test": run["method"], **LABELS}
    for name, intervals in results["intervals"].items():
        print(f"  {labels.get(name, name)}", *_table(results[name], intervals), sep="\n")
    judged = results.get("judged")
    print(f"The judge's figures are on {judged:,} of them." if judged else how_to_judge())
    print(
        "\nComplete a story of your own:\n  coins-jax complete "
        f"--model={shlex.quote(str(workdir))} {shlex.quote(OWN_STORY[run['task']])}"
    )


def _table(scores: Mapping[str, float], intervals: Mapping[str, Sequence[float]]) -> Iterator[str]:
    for name, value in scores.items():
        interval = "  ({:.2f} to {:.2f})".format(*intervals[name]) if name in intervals else ""
        yield f"    {name:<{max(10, *map(len, scores))}} {value:7.2f}{interval}"


def describe(completion: Completion) -> str:
    """The story with its written sentences marked and their rules beneath, then any others."""
    found = [completion, *completion.get("alternatives", ())]
    return "".join(f"{inert(line)}\n" for each in found for line in _lines(each))


def _lines(completion: Completion) -> Iterator[str]:
    steps = {step["position"]: step for step in completion["steps"]}
    for position, sentence in enumerate(completion["story"], start=1):
        if not (step := steps.get(position)):
            yield f"  given  {sentence}"
            continue
        yield f"written  {sentence}{' [reached the length limit]' * step['truncated']}"
        for kind in RELATIONS:
            yours = " [yours]" * (kind in step.get("given", ()))
            yield from (f"{kind:>17}: {rule}{yours}" for rule in step[kind])
    if "score" in completion:
        yield f"  score  {completion['score']:.2f}"
    yield ""
