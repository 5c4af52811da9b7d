"""GRF's view of ConceptNet: a graph of one-token concepts, and the part of it around a story."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Int

from coins_jax.core.text.words import STOP_WORDS, find_words, lemmas
from coins_jax.core.training.batching import round_up
from coins_jax.data.conceptnet import Triple
from coins_jax.inputs.vocabulary import Vocabulary

# Near-synonyms share a type; a star turns the edge round. HasContext has a type but no edges.
_TYPES = (
    "Antonym DistinctFrom",
    "AtLocation LocatedNear",
    "CapableOf",
    "Causes CausesDesire *MotivatedByGoal",
    "CreatedBy",
    "Desires",
    "",
    "HasProperty",
    "HasSubevent HasFirstSubevent HasLastSubevent HasPrerequisite Entails MannerOf",
    "IsA InstanceOf DefinedAs",
    "MadeOf",
    "NotCapableOf",
    "NotDesires",
    "PartOf *HasA",
    "RelatedTo SimilarTo Synonym",
    "UsedFor",
    "ReceivesAction",
)
_TYPE_OF = {name: at for at, names in enumerate(_TYPES) for name in names.split()}
# Each type, and each type reversed.
RELATIONS = 2 * len(_TYPES)
MOST_NODES, MOST_TRIPLES, PARENTS = 400, 800, 5


class Subgraph(NamedTuple):
    """Sources first, then hops 1 and 2, then padding. Each triple is listed at its end."""

    tokens: Int[Array | np.ndarray, "*rows nodes"]
    is_source: Bool[Array | np.ndarray, "*rows nodes"]
    parents: Int[Array | np.ndarray, "*rows nodes parents"]
    relations: Int[Array | np.ndarray, "*rows nodes parents"]
    is_triple: Bool[Array | np.ndarray, "*rows nodes parents"]


def words_of(texts: Iterable[str]) -> set[str]:
    """The lower-cased lemmas of their nouns and verbs."""
    split = ([word[0] for word in find_words(text)] for text in texts)
    return {lemma.lower() for words in split for _, lemma in lemmas(words, nouns=True)}


def build(triples: Iterable[Triple], vocabulary: Vocabulary, seen: set[str]) -> dict[str, Any]:
    """A `ConceptGraph` as plain lists. `seen` are the words of the training stories."""
    edges = set()
    for head, relation, tail, _ in triples:
        usable = head != tail and all(w.isalpha() and w not in STOP_WORDS for w in (head, tail))
        # A subgraph's edges all end in a word that training has seen.
        if usable and (head in seen or tail in seen):
            if relation in _TYPE_OF:
                edges.add((head, _TYPE_OF[relation], tail))
            elif f"*{relation}" in _TYPE_OF:
                edges.add((tail, _TYPE_OF[f"*{relation}"], head))
    words = sorted({word for edge in edges for word in edge[::2]})
    tokens = {word: int(ids[0]) for word in words if len(ids := vocabulary.encode(word)) == 1}
    node = {word: at for at, word in enumerate(tokens)}
    return {
        "names": list(tokens),
        "tokens": list(tokens.values()),
        "seen": [word in seen for word in tokens],
        "edges": sorted(
            [node[h], kind, node[t]] for h, kind, t in edges if h in node and t in node
        ),
    }


class ConceptGraph:
    def __init__(
        self,
        names: Sequence[str],
        tokens: Sequence[int],
        seen: Sequence[bool],
        edges: Sequence[Sequence[int]],
        *,
        neighbours: int,
    ):
        self.node = {name: at for at, name in enumerate(names)}
        self.tokens, self.seen, self.neighbours = np.array(tokens), np.array(seen), neighbours
        self.capacity = min(MOST_NODES, round_up(len(names), 8))
        forward = np.array(edges)
        both = np.concatenate([forward, forward[:, ::-1] + [0, len(_TYPES), 0]])
        # One relation a pair: the first by number.
        both = both[both[:, 1].argsort(kind="stable")]
        head, relation, tail = both[np.unique(both[:, ::2], axis=0, return_index=True)[1]].T
        # Entry [u, v] is the relation from u to v, plus 1.
        self.edges = scipy.sparse.csr_array((relation + 1, (head, tail)), (len(names),) * 2)

    def _nodes(self, words: set[str]) -> Int[np.ndarray, " nodes"]:
        return np.array(sorted(self.node[word] for word in words & self.node.keys()), int)

    def concept_tokens(self, words: set[str]) -> Int[np.ndarray, " nodes"]:
        return self.tokens[self._nodes(words)]

    def around(self, words: set[str]) -> Subgraph:
        """The concepts among `words`, and the best connected of those one and two steps away."""
        hops = [self._nodes(words)[: MOST_NODES - 2 * self.neighbours]]
        for _ in range(2):
            touched = (
                np.bincount(self.edges[hops[-1]].indices, minlength=len(self.seen)) * self.seen
            )
            touched[np.concatenate(hops)] = 0
            (candidates,) = touched.nonzero()
            hops.append(
                candidates[np.argsort(-touched[candidates], kind="stable")][: self.neighbours]
            )
        nodes, hop = np.concatenate(hops), np.repeat(np.arange(3), list(map(len, hops)))

        into = np.zeros((self.capacity, max(self.capacity, PARENTS)), int)
        between = self.edges[nodes][:, nodes].toarray().T
        into[: len(nodes), : len(nodes)] = between * (hop < hop[:, None])
        parents = np.argsort(into == 0, axis=1, kind="stable")[:, :PARENTS]
        relations = np.take_along_axis(into, parents, axis=1)
        # Over the cap, nodes lose their fifth triples first, so that none is cut off.
        is_triple = relations > 0
        is_triple &= is_triple.T.cumsum().reshape(PARENTS, -1).T <= MOST_TRIPLES
        return Subgraph(
            tokens=np.pad(self.tokens[nodes], (0, self.capacity - len(nodes))).astype(np.int32),
            is_source=np.arange(self.capacity) < len(hops[0]),
            parents=(parents * is_triple).astype(np.int32),
            relations=((relations - 1) * is_triple).astype(np.int32),
            is_triple=is_triple,
        )


def on_paths(graph: Subgraph, targets: Bool[np.ndarray, " nodes"]) -> Bool[np.ndarray, "nodes 5"]:
    """The triples on a path from a source to a target. Every node has a path from some source."""
    leads_there = targets.copy()
    leads_there[graph.parents[targets][graph.is_triple[targets]]] = True
    return leads_there[:, None] & graph.is_triple
