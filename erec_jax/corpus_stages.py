"""The stages before any BERT is trained: events of the pairs, the graph, and its embeddings."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coins_jax.core import files, stages
from coins_jax.core.errors import UserError
from coins_jax.core.progress import counted
from coins_jax.core.stages import Stage
from coins_jax.core.tables import data_files
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.records import Pair
from erec_jax.data.splits import Splits
from erec_jax.events import Event, find_events
from erec_jax.graph.edge_files import read_graph
from erec_jax.graph.edges import Graph, write_verb_graph
from erec_jax.graph.embedding import embed, rough_seconds
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.run import EMBEDDINGS, VECTORS
from erec_jax.settings import Settings

logger = logging.getLogger(__name__)

EVENTS, GRAPH = "events", "graph"
PAIRS, EDGES = Path(EVENTS, "pairs.jsonl"), Path(GRAPH, "edges.tsv")
# For the time estimate.
TAGGED_BYTES_PER_SECOND, USUAL_VERBS = 4e5, 2000


def read_tagged(workdir: Path) -> tuple[list[Pair], list[list[Event]]]:
    """The pairs for stage 2, and the verbs of each of their texts."""
    records = files.read_json_lines(workdir / PAIRS)
    verbs = [[Event(*event) for event in side] for record in records for side in record["events"]]
    return [Pair(*record["pair"]) for record in records], verbs


def write_vectors(workdir: Path, vectors: Vectors) -> dict[str, int]:
    with files.replacing(workdir / VECTORS) as file:
        vectors.write(file.buffer)
    return {"nodes": len(vectors.names), "nodes_left_out": len(vectors.left_out)}


@dataclasses.dataclass
class Corpus:
    """Inputs are read on first use, so that a continued run does not go through them again."""

    settings: Settings
    workdir: Path
    splits: Splits

    def __post_init__(self) -> None:
        data = self.settings.data
        if not data.pairs:
            raise UserError(
                "data.pairs is not set; name causal pairs with --config.data.pairs=PATH"
            )
        if data.graph and data.embeddings:
            raise UserError("data.graph and data.embeddings are both set; keep one")
        if data.graph_vocabulary and not data.graph:
            raise UserError("data.graph_vocabulary is set without data.graph; name its edges too")
        self.files = {"pairs": pair_files(data.pairs)}
        if self.settings.method == "erec":
            for name in ("graph", "graph_vocabulary", "embeddings"):
                if path := getattr(data, name):
                    self.files[name] = data_files(path)
        if any(str(file) == "-" for found in self.files.values() for file in found):
            raise UserError("`train` reads its data more than once; name files, not standard input")

    def hashes(self) -> dict[str, str]:
        return {name: files.hash_files(map(Path, found)) for name, found in self.files.items()}

    def _stream(self) -> PairStream:
        return PairStream(self.files["pairs"], self.settings.task, self.splits.held_out)

    @functools.cached_property
    def _sample(self) -> tuple[list[Pair], dict[str, int]]:
        data, stream = self.settings.data, self._stream()
        pairs = stream.sample(data.max_pairs, data.split_seed)
        if len(pairs) < 2:
            raise UserError(
                f"data.pairs gives {len(pairs)} pair(s) outside dev and test; name two or more"
            )
        return pairs, {**stream.counts, "used": len(pairs)}

    @functools.cached_property
    def _graph(self) -> Graph:
        data = self.settings.data
        return read_graph(data.graph or str(self.workdir / EDGES), data.graph_vocabulary)

    @functools.cached_property
    def _vectors(self) -> Vectors:
        return read_vectors(self.settings.data.embeddings)

    def pair_count(self) -> int:
        if summary := stages.read_record(self.workdir, EVENTS).get("summary"):
            return summary["pairs"]["used"]
        return len(self._sample[0])

    def stages(self) -> list[Stage]:
        """Faults in the inputs are found here, before a workdir is tied to them."""
        settings, data = self.settings, self.settings.data
        pipeline = [Stage(EVENTS, self._tag, seconds=self.pair_count() / 2000)]
        if settings.method != "erec":
            return pipeline
        nodes = USUAL_VERBS
        if not stages.is_finished(self.workdir, EMBEDDINGS):
            texts = [text for q in self.splits.train for text in (q.premise, *q.choices)]
            verbs = (e.lemma for found in find_events(texts, settings.tagger) for e in found)
            if data.graph or data.embeddings:
                names = (self._graph if data.graph else self._vectors).names
                _require_a_verb(data.graph or data.embeddings, names, verbs)
                nodes = len(names)
        if data.embeddings:
            return [
                *pipeline,
                Stage(EMBEDDINGS, lambda _: write_vectors(self.workdir, self._vectors)),
            ]
        if not data.graph:
            size = sum(Path(file).stat().st_size for file in self.files["pairs"])
            size = min(size, 100 * data.max_graph_pairs or size)
            pipeline.append(Stage(GRAPH, self._build_graph, seconds=size / TAGGED_BYTES_PER_SECOND))
        return [
            *pipeline,
            Stage(EMBEDDINGS, self._embed, seconds=rough_seconds(nodes, settings.embedding)),
        ]

    def _tag(self, folder: Path) -> Mapping[str, Any]:
        pairs, counts = self._sample
        logger.info("Pairs for stage 2: %s", counted(counts))

        def record(pair: Pair) -> dict[str, Any]:
            wanted = self.settings.method == "erec"
            return {
                "pair": pair,
                "events": find_events(pair, self.settings.tagger) if wanted else [],
            }

        files.write_lines(self.workdir / PAIRS, map(record, pairs))
        return {"pairs": counts}

    def _build_graph(self, folder: Path) -> Mapping[str, Any]:
        data, stream = self.settings.data, self._stream()
        pairs = (
            stream.sample(data.max_graph_pairs, data.split_seed) if data.max_graph_pairs else stream
        )
        with files.replacing(self.workdir / EDGES) as file:
            summary = write_verb_graph(pairs, self.settings.tagger, file)
        logger.info("Pairs for the graph: %s", counted(stream.counts))
        logger.info("Graph: %s", counted(summary))
        return {"pairs": stream.counts, **summary}

    def _embed(self, folder: Path) -> Mapping[str, Any]:
        vectors = embed(self._graph, self.settings.embedding, self.settings.upstream_seed)
        del self._graph  # It can take gigabytes.
        return write_vectors(self.workdir, vectors)


def _require_a_verb(path: str, names: Sequence[str], lemmas: Iterable[str]) -> None:
    nodes = Vectors(names, np.empty((len(names), 0)))
    if all(nodes.row(lemma) is None for lemma in lemmas):
        raise UserError(
            f"{path}: no verb of the training questions is a node (one is {names[0]!r}); "
            "name nodes by their lemmas or, if they are ids, add data.graph_vocabulary"
        )
