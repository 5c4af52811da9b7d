"""The stages before any BERT is trained: events of the pairs, the graph, and its embeddings."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.io.reading import data_files
from coins_jax.core.parallel import hosts, shards
from coins_jax.core.progress import counted
from coins_jax.core.training.batching import windows
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import SHARDS, Stage
from erec_jax.data.events import Event, find_events
from erec_jax.data.nli import sample_nli
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.records import Pair, Question, keys_of
from erec_jax.data.splits import Splits
from erec_jax.graph.edge_files import read_graph
from erec_jax.graph.edges import Graph, count_verb_edges, write_edges
from erec_jax.graph.embedding import embed, rough_seconds
from erec_jax.graph.skipgram import Snapshots
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.methods import Method
from erec_jax.pipeline.workdir import EMBEDDINGS, VECTORS
from erec_jax.settings import CHOICE_STAGES, GRAPH_PATHS, Settings

logger = logging.getLogger(__name__)

EVENTS, GRAPH = "events", "graph"
PAIRS, EDGES = Path(EVENTS, "pairs.jsonl"), Path(GRAPH, "edges.tsv")
# For the time estimate.
TAGGED_BYTES_PER_SECOND, USUAL_VERBS = 4e5, 2000
# Pairs in a shard, for stage 2 and for the graph.
TAGGED_AT_ONCE, COUNTED_AT_ONCE = 4096, 50_000
# The settings that the stages up to some point do not depend on.
_BEFORE_BERT = (*CHOICE_STAGES, "pretraining", "dropout", "adapters", "links")
_BEFORE_EMBEDDINGS = (*_BEFORE_BERT, "embedding", "upstream_seed")
_BEFORE_GRAPH = (*_BEFORE_EMBEDDINGS, *(f"data.{name}" for name in GRAPH_PATHS))


class Tagged(NamedTuple):
    """The pairs for stage 2, the verbs of each of their texts, and any labels."""

    pairs: Sequence[Pair]
    verbs: Sequence[Sequence[Event]] = ()
    labels: Sequence[int] = ()


def read_tagged(workdir: Path) -> Tagged:
    records = files.read_json_lines(workdir / PAIRS)
    return Tagged(
        pairs=[Pair(*record["pair"]) for record in records],
        verbs=[
            [Event(*event) for event in side] for record in records for side in record["events"]
        ],
        labels=[record["label"] for record in records if "label" in record],
    )


def write_vectors(workdir: Path, make: Callable[[], Vectors]) -> dict[str, int]:
    def write() -> dict[str, int]:
        vectors = make()
        with files.replacing(workdir / VECTORS) as file:
            vectors.write(file.buffer)
        return {"nodes": len(vectors.names), "nodes_left_out": len(vectors.left_out)}

    return hosts.on_leader(write)


def vectors_stage(workdir: Path, work: Callable[[Path], Mapping[str, Any]], **more: Any) -> Stage:
    verify = functools.partial(read_vectors, workdir / VECTORS)
    return Stage(EMBEDDINGS, work, outputs=(VECTORS,), verify=verify, **more)


@dataclasses.dataclass
class Corpus:
    """Inputs are read on first use, so that a continued run does not go through them again."""

    settings: Settings
    workdir: Path
    splits: Splits
    method: Method

    def __post_init__(self) -> None:
        data, self.source = self.settings.data, str(self.method.learns_from)
        if not getattr(data, self.source):
            what = "MNLI's training file" if self.source == "nli" else "causal pairs"
            raise UserError(
                f"data.{self.source} is not set; name {what} with --config.data.{self.source}=PATH"
            )
        if data.graph and data.embeddings:
            raise UserError("data.graph and data.embeddings are both set; keep one")
        if data.graph_vocabulary and not data.graph:
            raise UserError("data.graph_vocabulary is set without data.graph; name its edges too")
        self.files = {self.source: pair_files(getattr(data, self.source))}
        if self.method.has_events:
            for name in GRAPH_PATHS:
                if path := getattr(data, name):
                    self.files[name] = data_files(path)
        if any(str(file) == "-" for found in self.files.values() for file in found):
            raise UserError("`train` reads its data more than once; name files, not standard input")

    def hashes(self, remembered: files.Digests) -> dict[str, str]:
        return {name: remembered.hash_files(found) for name, found in self.files.items()}

    @property
    def hides_training_questions(self) -> bool:
        """A graph of words nearly holds its pairs, so a model would learn to overtrust it."""
        data = self.settings.data
        builds = self.method.has_events and not (data.graph or data.embeddings)
        return builds and self.settings.tagger == "words"

    def _stream(self, also_without: Sequence[Question] = ()) -> PairStream:
        left_out = self.splits.held_out | keys_of(also_without)
        return PairStream(self.files["pairs"], self.settings.task, left_out)

    @functools.cached_property
    def _sample(self) -> tuple[Tagged, dict[str, int]]:
        data = self.settings.data
        if self.source == "nli":
            labelled, counts = sample_nli(
                self.files["nli"], self.splits.held_out, data.max_pairs, data.split_seed
            )
            found = Tagged(list(labelled), labels=list(labelled.values()))
        else:
            stream = self._stream()
            found, counts = Tagged(stream.sample(data.max_pairs, data.split_seed)), stream.counts
        if (used := len(found.pairs)) < 2:
            raise UserError(
                f"data.{self.source} gives {used} pair(s) outside dev and test; name two or more"
            )
        return found, {**counts, "used": used}

    @functools.cached_property
    def _graph(self) -> Graph:
        data = self.settings.data
        return read_graph(data.graph or str(self.workdir / EDGES), data.graph_vocabulary)

    @functools.cached_property
    def _vectors(self) -> Vectors:
        return read_vectors(self.settings.data.embeddings)

    @property
    def sample(self) -> Tagged:
        """Stage 2's pairs, before they are tagged."""
        return self._sample[0]

    def stand_in(self) -> Vectors:
        """The vectors that are given, or zeros for the nodes that the graph is likely to have."""
        if self.settings.data.embeddings:
            return self._vectors
        if self.settings.data.graph:
            names = self._graph.names
        else:
            found = find_events(
                [text for pair in self.sample.pairs for text in pair], self.settings.tagger
            )
            names = sorted({event.lemma for events in found for event in events})
        return Vectors(names, np.zeros((len(names), self.settings.embedding.width), np.float32))

    def pair_count(self) -> int:
        if summary := stages.read_record(self.workdir, EVENTS).get("summary"):
            return summary["pairs"]["used"]
        return len(self.sample.pairs)

    def stages(self) -> list[Stage]:
        """Faults in the inputs are found here, before a workdir is tied to them."""
        settings, data = self.settings, self.settings.data
        pipeline = [
            Stage(
                EVENTS,
                self._tag,
                seconds=self.pair_count() / 2000,
                ignores=_BEFORE_GRAPH,
                outputs=(PAIRS,),
                verify=lambda: read_tagged(self.workdir),
            )
        ]
        if not self.method.has_events:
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
                vectors_stage(
                    self.workdir,
                    lambda _: write_vectors(self.workdir, lambda: self._vectors),
                    ignores=_BEFORE_BERT,
                ),
            ]
        if not data.graph:
            size = sum(file.stat().length for file in self.files["pairs"])
            size = min(size, 100 * data.max_graph_pairs or size)
            pipeline.append(
                Stage(
                    GRAPH,
                    self._build_graph,
                    seconds=size / TAGGED_BYTES_PER_SECOND,
                    ignores=_BEFORE_EMBEDDINGS,
                    outputs=(EDGES,),
                    verify=lambda: read_graph(str(self.workdir / EDGES)),
                )
            )
        return [
            *pipeline,
            vectors_stage(
                self.workdir,
                self._embed,
                seconds=rough_seconds(nodes, settings.embedding),
                ignores=_BEFORE_BERT,
            ),
        ]

    def _tag(self, folder: Path) -> Mapping[str, Any]:
        (pairs, _, labels), counts = self._sample
        logger.info("Pairs for stage 2: %s", counted(counts))

        def tag(batch: Sequence[Pair], _: int) -> list[Sequence[list[Event]]]:
            verbs = find_events([text for pair in batch for text in pair], self.settings.tagger)
            return list(windows(verbs, 2))

        events: Sequence[Any] = [[]] * len(pairs)
        if self.method.has_events:
            events = shards.map_items(
                tag,
                pairs,
                folder / SHARDS / EVENTS,
                size=len,
                batch_size=TAGGED_AT_ONCE,
                unit="pair",
            )
        records = (
            {"pair": pair, "events": events[at]} | ({"label": labels[at]} if labels else {})
            for at, pair in enumerate(pairs)
        )
        hosts.on_leader(lambda: files.write_lines(self.workdir / PAIRS, records))
        return {"pairs": counts}

    def _build_graph(self, folder: Path) -> Mapping[str, Any]:
        hidden = self.splits.train + self.splits.choices if self.hides_training_questions else []
        data, stream, parts = self.settings.data, self._stream(hidden), folder / SHARDS
        pairs = (
            stream.sample(data.max_graph_pairs, data.split_seed) if data.max_graph_pairs else stream
        )
        done, numbers = set(hosts.on_leader(lambda: [n for n, _ in shards.read(parts)])), []

        def waiting() -> Iterable[tuple[int, list[Pair]]]:
            for number, window in enumerate(windows(pairs, COUNTED_AT_ONCE)):
                numbers.append(number)
                if number not in done:
                    yield number, window

        def count(window: list[Pair]) -> tuple[list[Any], int]:
            edges, used = count_verb_edges(window, self.settings.tagger)
            return list(edges.items()), used

        def merge() -> dict[str, int]:
            total: collections.Counter[tuple[str, str]] = collections.Counter()
            used = []
            for _, (edges, pairs_used) in shards.read(parts):
                total.update({tuple(edge): weight for edge, weight in edges})
                used.append(pairs_used)
            shards.require_all(parts, len(used), len(numbers))
            with files.replacing(self.workdir / EDGES) as file:
                return write_edges(total, sum(used), file)

        shards.fill(parts, count, waiting())
        summary = hosts.on_leader(merge)
        logger.info("Pairs for the graph: %s", counted(stream.counts))
        logger.info("Graph: %s", counted(summary))
        return {"pairs": stream.counts, **summary}

    def _embed(self, folder: Path) -> Mapping[str, Any]:
        settings = self.settings
        snapshots = Snapshots(folder / SHARDS, settings.checkpoint_minutes)
        summary = write_vectors(
            self.workdir,
            lambda: embed(self._graph, settings.embedding, settings.upstream_seed, snapshots),
        )
        vars(self).pop("_graph", None)  # It can take gigabytes.
        return summary


def _require_a_verb(path: str, names: Sequence[str], lemmas: Iterable[str]) -> None:
    nodes = Vectors(names, np.empty((len(names), 0)))
    if all(nodes.row(lemma) is None for lemma in lemmas):
        raise UserError(
            f"{path}: no verb of the training questions is a node (one is {names[0]!r}); "
            "name nodes by their lemmas or, if they are ids, add data.graph_vocabulary"
        )
