"""The `check` command: what a file of questions, pairs, edges or vectors is read as."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable

from coins_jax.core.io import inspection, tables
from coins_jax.core.io.datasets import for_split
from coins_jax.core.io.inspection import Summary, spread, words
from coins_jax.core.io.tables import is_json
from erec_jax.data.events import TaggerName
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.questions import (
    has_choices,
    is_story,
    question_rows,
    question_to_json,
    read_questions,
)
from erec_jax.data.records import Question, Task, keys_of, without

KINDS = "questions", "pairs", "graph", "vectors"
# Pairs whose lengths are measured. The rest are only counted.
MEASURED = 100_000
_ENDS, _WEIGHTS = {"cause", "source", "src"}, {"count", "weight", "frequency", "freq"}
_NUMBER = re.compile(r"(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?(?![\w.])")


def _guess(path: str) -> str:
    if (file := pair_files(path)[0]).suffix == ".npz":
        return "vectors"
    head = inspection.head(file)
    if is_json(head):
        record = next(tables.json_rows(head))
        if has_choices(record.fields):
            return "questions"
        if _WEIGHTS & record.fields.keys():
            return "graph"
        head = [head[0]._replace(text="\t".join(map(record.text, record.fields)))]
    elif question_rows(head, head):
        return "questions"
    if tables.mostly(len(_NUMBER.findall(line.text)) > 7 for line in head):
        return "vectors"
    if header := tables.find_header(head, lambda names: bool(_ENDS & {*names})):
        if _WEIGHTS & {*header.columns}:
            return "graph"
        head = [line for line in head if line.number > header.line.number]
    # The sides of a pair are phrases, and an edge has two words and numbers.
    is_edge = (
        len(re.findall(r"[^\W\d]\w*", _NUMBER.sub("", line.text.partition("{")[0]))) <= 2
        for line in head
    )
    return "graph" if tables.mostly(is_edge) else "pairs"


def _task(path: str) -> Task:
    """Questions that have no premise but numbered sentences are stories with endings."""
    head = inspection.head(pair_files(path)[0])
    row = next(question_rows(head, head) or iter(()), None)
    return "sct" if row and has_choices(row.fields) and is_story(row) else "copa"


def _questions(test: set[str] | None, task: Task | None, path: str) -> Summary:
    found = list(read_questions(path, task or _task(path)))
    answers = (str(q.answer + 1) if q.answer is not None else "none" for q in found)
    overlap = {} if test is None else {"also_in_test": len(found) - len(without(found, test))}
    return {
        "questions": len(found),
        "distinct": len({q.fingerprint for q in found}),
        **overlap,
        "asks_for": collections.Counter(q.asks_for for q in found),
        "answers": dict(sorted(collections.Counter(answers).items())),
        "choices": spread(len(q.choices) for q in found),
        "words_a_premise": words(q.premise for q in found),
        "words_a_choice": words(choice for q in found for choice in q.choices),
        "first": question_to_json(found[0]),
    }


def _pairs(test: set[str] | None, task: Task, path: str) -> Summary:
    pairs = iter(stream := PairStream(pair_files(path), task, test or ()))
    first = list(itertools.islice(pairs, MEASURED))
    collections.deque(pairs, maxlen=0)
    return {
        "pairs": stream.counts["read"],
        **({} if test is None else {"also_in_test": stream.counts["in_dev_or_test"]}),
        "without_words": stream.counts["without_words"],
        "words_a_side": words(side for pair in first for side in pair),
        "first": dict(zip(("cause", "effect"), first[0], strict=True)) if first else None,
    }


def _graph(test: Callable[[], list[Question]] | None, tagger: TaggerName, path: str) -> Summary:
    from erec_jax.graph import worth
    from erec_jax.graph.edge_files import read_edges, read_graph

    names, ends, weights = read_edges(path)
    cause, effect = (names[node] for node in ends[:, 0])
    first = {"cause": cause, "effect": effect, "count": float(weights[0])}
    return {
        "nodes": len(names),
        "edges": len(weights),
        "total_count": weights.sum(),
        "first": first,
    } | ({"test": worth.of_graph(read_graph(path), test(), tagger)} if test else {})


def _vectors(test: Callable[[], list[Question]] | None, tagger: TaggerName, path: str) -> Summary:
    from erec_jax.graph import worth
    from erec_jax.graph.vectors import read_vectors

    found = read_vectors(path)
    return {
        "vectors": len(found.names),
        "width": found.vectors.shape[1],
        "first": found.names[0],
    } | ({"test": worth.of_vectors(found, test(), tagger)} if test else {})


def check(
    source: str, kind: str | None, test: str | None, task: Task | None, tagger: TaggerName
) -> Summary:
    path = for_split(test, "test") if test else ""
    task = task or (_task(path) if os.path.isfile(path) else None)

    def questions(answers: bool = True) -> list[Question]:
        return list(read_questions(path, task or "copa", answers=answers))

    def keys() -> set[str] | None:
        return keys_of(questions(answers=False)) if test else None

    kinds: dict[str, Callable[[str], Summary]] = {
        "questions": lambda file: _questions(keys(), task, file),
        "pairs": lambda file: _pairs(keys(), task or "copa", file),
        "graph": functools.partial(_graph, questions if test else None, tagger),
        "vectors": functools.partial(_vectors, questions if test else None, tagger),
    }
    return inspection.inspect(source, kind, _guess, kinds)
