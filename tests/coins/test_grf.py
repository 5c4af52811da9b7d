"""GRF against loops over its equations in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax

from coins_jax import gpt2, layouts
from coins_jax.core.nn import parameters
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.data.conceptnet import Triple
from coins_jax.decoding.baselines import write_with_graph
from coins_jax.inputs import concepts
from coins_jax.inputs.concepts import ConceptGraph, words_of
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import Markers, unpad
from coins_jax.models import grf
from coins_jax.packing import Pair, Shape
from coins_jax.settings import Grf

CONFIG = gpt2.GPT2Config(48, layers=1, width=16, heads=2, inner_width=32)
MARKS, SETTINGS = Markers(*range(40, 48)), Grf()
PARAMS = large_random_params(
    CONFIG.shapes | {grf.REASONER: parameters.shapes(grf.Reasoner, CONFIG)}
)
PARAMS[grf.REASONER] = jax.tree.map(lambda array: 0.6 * array, PARAMS[grf.REASONER])
NAMES = [f"w{n:02}" for n in range(20)]


def random_graph(seed, edges=45, neighbours=5):
    rng = np.random.default_rng(seed)
    drawn = [[u, r, v] for u, r, v in rng.integers(0, [20, 17, 20], (edges, 3)).tolist() if u != v]
    seen, drawn = rng.random(20) < 0.9, drawn or [[0, 0, 1]]
    return ConceptGraph(NAMES, range(10, 30), seen, drawn, neighbours=neighbours), drawn


def triples_of(graph):
    return [
        (graph.parents[v, k], graph.relations[v, k], v) for v, k in np.argwhere(graph.is_triple)
    ]


@given(st.integers(0, 999), st.integers(1, 150), st.sets(st.integers(0, 19), max_size=9))
def test_subgraphs_match_brute_force(seed, count, sources):
    graph, edges = random_graph(seed, count)
    relation = {}
    for u, r, v in sorted([*edges, *([v, r + 17, u] for u, r, v in edges)], key=lambda e: e[1]):
        relation.setdefault((u, v), r)
    hops = [sorted(sources)]
    for _ in range(2):
        free = [v for v in range(20) if graph.seen[v] and all(v not in hop for hop in hops)]
        touches = {v: sum((u, v) in relation for u in hops[-1]) for v in free}
        hops.append(sorted(filter(touches.get, free), key=lambda v: -touches[v])[:5])
    want = [
        triple
        for k in (1, 2)
        for v in hops[k]
        for triple in [
            (u, relation[u, v], v) for hop in hops[:k] for u in hop if (u, v) in relation
        ][:5]
    ]
    found = graph.around({NAMES[n] for n in sources} | {"unknown"})
    assert [
        (found.tokens[u] - 10, r, found.tokens[v] - 10) for u, r, v in triples_of(found)
    ] == want
    assert (found.tokens[found.is_source] - 10).tolist() == hops[0]


def test_a_dense_subgraph_is_capped_and_no_node_is_cut_off():
    names, rng = [f"w{n:03}" for n in range(600)], np.random.default_rng(0)
    edges = [e for e in rng.integers(0, [600, 17, 600], (30_000, 3)).tolist() if e[0] != e[2]]
    graph = ConceptGraph(names, range(600), [True] * 600, edges, neighbours=100)
    found = graph.around(set(names[:250]))
    assert (len(found.tokens), found.is_triple.sum()) == (400, 800)
    assert (found.is_triple.any(1) == ~found.is_source).all()


def test_the_graph_merges_relations_and_keeps_only_single_tokens():
    triples = [
        Triple("day", "HasA", "night"),
        Triple("day", "Synonym", "time"),
        Triple("day", "HasContext", "home"),
        Triple("day", "RelatedTo", "day"),
        Triple("day", "RelatedTo", "the"),
        Triple("day", "RelatedTo", "qzxqzx"),
        Triple("day", "RelatedTo", "new day"),
    ]
    built = concepts.build(
        triples, Vocabulary.learn(["day night time home the"] * 9, 400), {"day", "time"}
    )
    assert (built["names"], built["seen"]) == (["day", "night", "time"], [True, False, True])
    assert built["edges"] == [[0, 14, 2], [1, 13, 0]]
    assert words_of(["Two dogs chased the red cars."]) == {"dog", "chase", "car"}


def reference(example):
    """For each target: P_LM, the gate, P_graph over the vocabulary, and each triple's R."""
    own = jax.tree.map(np.float64, PARAMS[grf.REASONER])
    (prompt, target), graph = example.pair, example.graph
    model, tokens = CONFIG.bind(grf.split(PARAMS)[0]), np.r_[prompt, target[:-1]]
    causal = np.tri(len(tokens), dtype=bool)
    states = jax.jit(lambda m: m(tokens[None], np.arange(len(tokens))[None], causal[None]))(model)
    triples, nodes = triples_of(graph), range(len(graph.tokens))
    h, r = PARAMS["token_table"][graph.tokens], own["relation_table"]
    for layer in own["layers"].values():
        means = np.zeros_like(h)
        for n in nodes:
            near = [h[v if u == n else u] - r[k] for u, k, v in triples if n in (u, v)]
            means[n] = np.mean(near, 0) if near else 0
        h = np.maximum(0, h @ layer["own"]["kernel"] + means @ layer["neighbours"]["kernel"])
        r = r @ layer["relation"]["kernel"]
    w_t = np.vstack([own[part]["kernel"] for part in ("head", "relation", "tail")])
    reached = sorted({v for _, _, v in triples})
    for o in np.asarray(states)[0, len(prompt) - 1 :]:
        relevance = [expit(o @ (np.r_[h[u], r[k], h[v]] @ w_t)) for u, k, v in triples]
        scores = [graph.is_source * 1.0]
        for _ in range(2):
            offers = [
                (v, 0.5 * scores[-1][u] + x)
                for (u, _, v), x in zip(triples, relevance, strict=True)
            ]
            scores.append(
                np.array([max([x for v, x in offers if v == n], default=0) for n in nodes])
            )
        on_graph, gate = np.zeros(48), 0
        if reached:
            on_graph[graph.tokens[reached]] = softmax((scores[1] + scores[2])[reached])
            gate = expit(o @ own["gate"]["kernel"] + own["gate"]["bias"]).item()
        yield (
            np.exp(log_softmax(PARAMS["token_table"][:48] @ o)),
            gate,
            on_graph,
            np.array(relevance),
        )


@pytest.fixture(scope="module")
def examples():
    graph, rng = random_graph(1)[0], np.random.default_rng(0)
    graphs = [graph.around(set(names)) for names in (NAMES[:2], NAMES[5:8], [])]
    reached = graphs[0].tokens[graphs[0].is_triple.any(1)]
    # With concepts of both hops in the gold text; with none in the subgraph; with no subgraph.
    targets = [[reached[-1], 3, reached[0], 40], [4, 5, 40], [11, 40]]
    return [
        grf.Example(
            Pair(rng.integers(40, size=5), np.array(t)),
            g,
            np.array([t[0], reached[0]][: len(t) - 2]),
        )
        for t, g in zip(targets, graphs, strict=True)
    ]


def test_loss_and_likelihood_match_numpy(examples):
    def bce(p, label):
        return -np.log(np.where(label, p, 1 - p))

    words, gates, relevances, nll = [], [], [], []
    for each in examples:
        triples, graph = triples_of(each.graph), each.graph
        wanted = {v for _, _, v in triples if graph.tokens[v] in each.concepts}
        on_path = [
            v in wanted or any(u == v and w in wanted for u, _, w in triples) for *_, v in triples
        ]
        labels = [token in graph.tokens[[*wanted]] for token in each.pair.target]
        nll.append(0)
        for token, label, found in zip(each.pair.target, labels, reference(each), strict=True):
            language, gate, on_graph, relevance = found
            mixed = (1 - gate) * language[token] + gate * on_graph[token]
            words.append(-np.log(max(mixed if any(labels) else language[token], 1e-5)))
            gates += [bce(gate, label)] * any(labels)
            relevances += [*bce(relevance, on_path)]
            nll[-1] -= np.log(mixed)
    assert len(gates) == 4
    rows, objective = grf.pack(examples, Shape(16, 8), 48), grf.Objective(CONFIG, SETTINGS)
    loss, gradients = jax.jit(jax.value_and_grad(lambda p: objective(p, rows, None).sum()))(PARAMS)
    assert loss == pytest.approx(
        np.mean(words) + 3 * np.mean(gates) + 5 * np.mean(relevances), 1e-4
    )
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))
    np.testing.assert_allclose(jax.jit(objective.nll)(PARAMS, rows), nll, 1e-4)
    assert not jax.jit(objective)(PARAMS, jax.tree.map(np.zeros_like, rows), None).any()


def test_greedy_search_follows_the_mixture(examples):
    language, own = grf.split(PARAMS)
    models = CONFIG.for_decoding(language), parameters.bind(grf.Reasoner, CONFIG, own)
    prompts = layouts.stack([each.pair.prompt for each in examples])
    graphs = grf.stack([each.graph for each in examples])
    written = np.asarray(
        write_with_graph(*models, prompts, graphs, MARKS, limit=6, beam=1, gamma=0.5)
    )
    changed_by_graph = 0
    for each, tokens in zip(examples, map(unpad, written), strict=True):
        steps = reference(each._replace(pair=Pair(each.pair.prompt, tokens)))
        for token, (language, gate, on_graph, _) in zip(tokens, steps, strict=True):
            assert token == ((1 - gate) * language + gate * on_graph)[:40].argmax()
            changed_by_graph += token != language[:40].argmax()
    assert changed_by_graph
