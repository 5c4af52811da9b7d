"""`study write` and `study read`: rating sheets out, and majorities with their agreement back."""

import argparse
import collections
import logging
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files, reading, tables
from coins_jax.core.io.sheets import to_csv
from coins_jax.core.io.tables import Row
from coins_jax.core.reporting.statistics import fleiss_kappa
from coins_jax.core.workflow import outputs
from coins_jax.evaluation import study
from coins_jax.evaluation.study import QUESTIONS, Item

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
KEY, SHEETS, INSTRUCTIONS = "key.json", "sheets", "README.txt"
MOST_RATERS = 99
WHO = "filled in by"
_WHO_FORMS = "`person`, or `model` and its name"
_ABBREVIATIONS = {"y": "yes", "n": "no", "t": "tie"}


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.action == "read":
        return read(args.study, args.input or str(args.study / SHEETS))
    raters = (1 if args.kind == "side_by_side" else 3) if args.raters is None else args.raters
    if not 1 <= raters <= MOST_RATERS:
        raise UserError(f"--raters={raters} is not allowed; give 1 to {MOST_RATERS}")
    paths = {text.partition("=")[0]: text.split("=", 1)[-1] for text in args.predictions}
    if len(paths) < len(args.predictions):
        raise UserError("two --predictions have the same name; give each its own, as NAME=PATH")
    systems = {name: study.read_completions(path) for name, path in paths.items()}
    usual = 50 if args.kind == "relevance" else 100
    rng = random.Random(args.seed)
    drawn = study.draw(args.kind, systems, usual if args.stories is None else args.stories, rng)
    write(drawn, args.output, raters, args.seed, rng)
    return None


def write(drawn: Sequence[Item], output: Path, raters: int, seed: int, rng: random.Random) -> None:
    # Names give nothing away and are this study's own. The letter keeps them from being numbers.
    study = files.hash_texts(map(repr, drawn))
    named = {f"q{files.hash_texts([study, str(at)])[:12]}": item for at, item in enumerate(drawn)}
    questions = dict.fromkeys(item.question for item in drawn)
    with outputs.new_folder(output) as folder:
        (folder / SHEETS).mkdir()
        for question in questions:
            to_fill = ["answer", WHO] if QUESTIONS[question].asks_who else ["answer"]
            head, blank = ["item", *QUESTIONS[question].columns, *to_fill], [""] * len(to_fill)
            rows = [
                [name, *it.cells, *blank] for name, it in named.items() if it.question == question
            ]
            for rater in range(1, raters + 1):
                rng.shuffle(rows)
                # Without the byte order mark, Excel misreads accents.
                sheet = "\ufeff" + to_csv([head, *rows])
                (folder / SHEETS / f"rater{rater}_{question}.csv").write_text(sheet)
        (folder / SHEETS / INSTRUCTIONS).write_text(
            "\n\n".join(_instructions(list(questions))) + "\n"
        )
        key = {name: item._asdict() for name, item in named.items()}
        facts = {"format_version": FORMAT_VERSION, "seed": seed, "raters": raters}
        files.write_json(folder / KEY, facts | {"items": key})
    logger.info(
        "%d items for each of %d raters are in %s. Keep %s from them: it names the systems.",
        *(len(drawn), raters, output / SHEETS, output / KEY),
    )


def _instructions(questions: Sequence[str]) -> list[str]:
    return [
        "Fill in the column `answer` in every row of the sheets with your number, in the order "
        "below. Work alone, and leave the column `item` as it is. Save each sheet as CSV UTF-8. "
        "An apostrophe at the start of a cell is no part of the text.",
        *(
            f"{name}: {QUESTIONS[name].instructions} Answer {' or '.join(QUESTIONS[name].answers)}."
            + f" Under `{WHO}`, write once who you are: {_WHO_FORMS}." * QUESTIONS[name].asks_who
            for name in questions
        ),
    ]


def read(study: Path, sheets: str) -> dict[str, Any]:
    if not (study / KEY).is_file():
        raise UserError(f"{study} has no {KEY}; name the folder that `study write` made")
    if (key := files.read_json(study / KEY))["format_version"] > FORMAT_VERSION:
        raise UserError(f"{study} has format version {key['format_version']}; upgrade coins-jax")
    known = {name: Item(**item) for name, item in key["items"].items()}
    votes: dict[str, dict[str, str]] = {name: {} for name in known}
    raters: collections.Counter[str] = collections.Counter()
    for file in reading.data_files(sheets):
        rows = list(
            tables.read_named(file, lambda names: {"item", "answer"} <= {*names}, "item, answer")
        )
        for name, (where, answer) in (found := _answers(rows, known)).items():
            votes[name][where] = answer
        if any(QUESTIONS[known[name].question].asks_who for name in found):
            raters[_who(file, rows)] += 1
    groups = collections.defaultdict(list)
    for name, item in known.items():
        if len(votes[name]) != key["raters"]:
            raise UserError(
                f"{sheets}: {item.question} item {name} has {len(votes[name])} answer(s) "
                f"({', '.join(votes[name]) or 'in no sheet'}), not {key['raters']}; "
                "put each rater's sheet there once, with all its rows"
            )
        answers = QUESTIONS[item.question].answers
        order = (answers[1], answers[0], *answers[2:]) if item.is_swapped else answers
        groups[item.question, item.group].append([[*votes[name].values()].count(a) for a in order])
    results: dict[str, Any] = {"raters": key["raters"]} | (
        {"filled_in_by": raters} if raters else {}
    )
    for (question, group), counts in sorted(groups.items()):
        results.setdefault(question, {})[group] = _summary(np.array(counts))
    return results


def _who(file: Path, rows: Sequence[Row]) -> str:
    said = {row.text(*tables.column_names([WHO])).lower() for row in rows} - {""}
    found = re.fullmatch(r"(?:a )?(?:(person|human)|model\b[\s:,-]*(.*?))\.?", "\n".join(said))
    if not found:
        raise UserError(f"{file}: cannot tell who filled it in; under `{WHO}` write {_WHO_FORMS}")
    return "person" if found[1] else f"model {found[2]}".strip()


def _answers(rows: Sequence[Row], known: Mapping[str, Item]) -> dict[str, tuple[str, str]]:
    """Where each item's answer stands, and what it is."""
    found: dict[str, tuple[str, str]] = {}
    for row in rows:
        line, name, given = (
            row.line,
            row.text("item").lower(),
            row.text("answer").rstrip(".").lower(),
        )
        if name not in known:
            raise UserError(f"{line.where}: {name!r} is no item of this study; name the right one")
        if name in found:
            raise UserError(f"{line.where}: this item is also at {found[name][0]}; remove one")
        allowed = {answer.lower(): answer for answer in QUESTIONS[known[name].question].answers}
        if (answer := _ABBREVIATIONS.get(given, given)) not in allowed:
            fault = f"the answer is {row.text('answer')!r}" if given else "no answer"
            raise UserError(f"{line.where}: {fault}; write {' or '.join(allowed.values())}")
        found[name] = line.where, allowed[answer]
    return found


def _summary(votes: np.ndarray) -> dict[str, Any]:
    """Per cent of items by their majority. `votes` count win, loss and tie, or yes and no."""
    first, second = (100 * np.mean(2 * votes[:, at] > votes[0].sum()).item() for at in range(2))
    names = ("win", "loss", "tie") if votes.shape[1] == 3 else ("yes", "no", "undecided")
    shares = dict(zip(names, (first, second, 100 - first - second), strict=True))
    rounded = {name: abs(round(share, 6)) for name, share in shares.items()}
    return {"items": len(votes), **rounded, "kappa": fleiss_kappa(votes)}
