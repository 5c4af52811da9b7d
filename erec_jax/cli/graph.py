"""The commands that lead from text to event vectors: `events`, `graph` and `embed`."""

import logging
from collections.abc import Sequence

from etils.epath import Path

from coins_jax.core.io import files, reading
from coins_jax.core.io.prose import read_sentences
from coins_jax.core.progress import counted
from coins_jax.core.training.batching import windows
from coins_jax.core.workflow import outputs
from erec_jax.data.events import TaggerName, find_events
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.questions import read_questions
from erec_jax.data.records import Task, keys_of
from erec_jax.graph.edges import count_verb_edges, write_edges
from erec_jax.graph.settings import Embedding

logger = logging.getLogger(__name__)


def events(source: str, output: Path | None, tagger: TaggerName) -> None:
    sentences = (text for file in reading.data_files(source) for text in read_sentences(file))
    with outputs.destination(output, source) as file:
        for texts in windows(sentences, 1000):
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
    paths = [file for source in sources for file in pair_files(source)]
    stream = PairStream(paths, task, keys_of(questions))
    with outputs.destination(output, *paths, *exclude) as file:
        summary = write_edges(*count_verb_edges(stream, tagger), file)
    logger.info("Pairs: %s", counted(stream.counts))
    logger.info("Graph: %s", counted(summary))


def embed(source: str, vocabulary: str, output: Path, settings: Embedding, seed: int) -> None:
    # The other two commands start without JAX and Arrow.
    from erec_jax.graph import edge_files, embedding

    with outputs.destination(output, source, vocabulary) as file:
        vectors = embedding.embed(edge_files.read_graph(source, vocabulary), settings, seed)
        vectors.write(file.buffer)
    logger.info("Wrote %s vectors to %s", f"{len(vectors.names):,}", output)
