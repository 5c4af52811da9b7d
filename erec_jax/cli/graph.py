"""The commands that lead from text to event vectors: `events`, `graph` and `embed`."""

import logging
from collections.abc import Sequence

from etils.epath import Path

from coins_jax.core import cli, files, tables
from coins_jax.core.batching import windows
from coins_jax.core.progress import counted
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.questions import read_questions
from erec_jax.data.records import Task
from erec_jax.events import TaggerName, find_events
from erec_jax.graph.edges import count_verb_edges, write_edges
from erec_jax.graph.settings import Embedding

logger = logging.getLogger(__name__)


def events(source: str, output: Path | None, tagger: TaggerName) -> None:
    lines = (line for file in tables.data_files(source) for line in tables.read_lines(file))
    with cli.destination(output, source) as file:
        for texts in windows((line.text for line in tables.filled(lines)), 1000):
            for text, found in zip(texts, find_events(texts, tagger), strict=True):
                file.write(files.to_line({"text": text, "events": [e._asdict() for e in found]}))


def graph(
    sources: Sequence[str],
    exclude: Sequence[str],
    output: Path | None,
    task: Task,
    tagger: TaggerName,
) -> None:
    questions = (q for path in exclude for q in read_questions(path, task, answers=False))
    held_out = {pair.key for question in questions for pair in question.revealing_pairs()}
    paths = [file for source in sources for file in pair_files(source)]
    stream = PairStream(paths, task, held_out)
    with cli.destination(output, *map(str, paths), *exclude) as file:
        summary = write_edges(*count_verb_edges(stream, tagger), file)
    logger.info("Pairs: %s", counted(stream.counts))
    logger.info("Graph: %s", counted(summary))


def embed(source: str, vocabulary: str, output: Path, settings: Embedding, seed: int) -> None:
    # The other two commands start without JAX and Arrow.
    from erec_jax.graph import edge_files, embedding

    with cli.destination(output, source, vocabulary) as file:
        vectors = embedding.embed(edge_files.read_graph(source, vocabulary), settings, seed)
        vectors.write(file.buffer)
    logger.info("Wrote %s vectors to %s", f"{len(vectors.names):,}", output)
