import contextlib
import dataclasses
import itertools
import multiprocessing

import jax
import numpy as np
import pytest
from erec_quality import wiki_micro_f1
from hypothesis import given
from hypothesis import strategies as st
from runs import flip_a_byte, largest_file
from scipy.special import expit

from coins_jax.core.errors import Stopped, UserError
from coins_jax.core.parallel import hosts
from erec_jax.graph import deepwalk, skipgram
from erec_jax.graph.association import cause_and_effect_vectors
from erec_jax.graph.edges import from_edges
from erec_jax.graph.embedding import embed
from erec_jax.graph.settings import Embedding
from erec_jax.graph.skipgram import Groups, Snapshots

LINE = Embedding(algorithm="line", width=16, samples=66_000)
DEEPWALK = Embedding(width=16)


def graph_of(*edges):
    names = sorted({name for edge in edges for name in edge[:2]})
    causes, effects = (np.array([names.index(edge[end]) for edge in edges]) for end in (0, 1))
    return from_edges(names, causes, effects, np.array([edge[2] for edge in edges], float))


def drawn(monkeypatch, graph, settings):
    """All the groups that an algorithm would train on, and the rate of each step."""
    chunks = []

    def train(name, nodes, width, work, *rest):
        chunks.extend(work(0))
        return np.ones((nodes, width))

    monkeypatch.setattr(skipgram, "train", train)
    embed(graph, settings, 0)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)


def test_a_step_is_the_sum_of_its_pairs_updates():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(10, 4)).astype("f")
    groups = Groups(
        rng.integers(5, size=(3, 2)),
        rng.integers(5, 10, (3, 4)),
        rng.integers(-2, 3, (3, 2, 4)) / 2,
    )
    want = table.copy()
    for (group, n, m), pairs in np.ndenumerate(groups.pairs):
        u, c = groups.centres[group, n], groups.contexts[group, m]
        step = 0.025 * abs(pairs) * ((pairs > 0) - expit(table[u] @ table[c]))
        want[u] += step * table[c]
        want[c] += step * table[u]
    got, _ = skipgram.descend(table, jax.tree.map(lambda a: a[None], groups), np.array([0.025]))
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("product", [1e4, -1e4])
def test_huge_products_give_a_finite_gradient(product):
    centre, contexts = np.full((1, 1, 1), 100.0), np.full((1, 2, 1), product / 100)
    gradients = skipgram.gradients(centre, contexts, np.array([[[1.0, -1.0]]]))
    assert [abs(side).sum() for side in gradients] == pytest.approx([100, 100])


def test_a_run_that_diverges_names_the_step():
    with pytest.raises(UserError, match=r"LINE order 2 diverged at step \d+; lower"):
        embed(
            graph_of(("a", "b", 1), ("b", "c", 1)), dataclasses.replace(LINE, learning_rate=1e9), 0
        )


@pytest.mark.parametrize("order", ["first", "second", "both"])
def test_a_rare_node_that_is_only_a_target_gets_a_vector(order):
    graph = graph_of(("a", "b", 1000), ("b", "a", 1000), ("b", "c", 1))
    found = embed(graph, dataclasses.replace(LINE, order=order), 0)
    assert (found.names, found.left_out, found.vectors.shape) == (["a", "b", "c"], [], (3, 16))
    np.testing.assert_allclose(np.linalg.norm(found.vectors, axis=1), 1, atol=1e-6)


def test_nodes_that_cannot_be_trained_are_reported():
    graph = graph_of(("a", "b", 1e12), ("c", "a", 1), ("d", "d", 1e12), ("e", "a", 0))
    assert embed(graph, LINE, 0).left_out == ["c", "e"]
    assert embed(graph, DEEPWALK, 0).left_out == ["d", "e"]
    with pytest.raises(UserError, match="all nodes of the graph have no neighbour"):
        embed(graph_of(("a", "a", 1)), DEEPWALK, 0)


@pytest.mark.parametrize("settings", [LINE, DEEPWALK])
def test_a_seed_fixes_the_vectors_and_two_hubs_leaves_come_apart(settings):
    graph = graph_of(*((hub, f"{hub}{n}", 1) for hub in "ab" for n in range(40)))
    first, again, other = (embed(graph, settings, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.vectors, again.vectors)
    assert abs(first.vectors - other.vectors).max() > 0.01
    a, b = (first.vectors[[first.row(f"{hub}{n}") for n in range(40)]] for hub in "ab")
    assert (a @ a.T).min() > (a @ b.T).max()


@given(st.lists(st.tuples(*[st.sampled_from("abcdef")] * 2, st.integers(1, 50)), min_size=1))
def test_at_full_rank_a_cause_times_an_effect_is_their_information(edges):
    weights = graph_of(*edges).weights
    seen = weights.toarray()
    expected, usual = np.outer(seen.sum(1), seen.sum(0)) / seen.sum(), np.median(seen[seen > 0])
    causes, effects = cause_and_effect_vectors(weights, 15, np.random.default_rng(0))
    want = np.log((seen + usual) / (expected + usual)).clip(0)
    np.testing.assert_allclose(causes @ effects[:, :7].T, want, atol=1e-5)


def test_svd_tells_cause_from_effect_where_no_edge_says_so():
    # Three groups in a ring, each of which leads to the next, with half of those edges known.
    rng, group = np.random.default_rng(0), np.arange(60) % 3
    leads = (group[:, None] + 1) % 3 == group
    known = leads & (rng.random(leads.shape) < 0.5)
    graph = graph_of(*((f"{a:02}", f"{b:02}", 1) for a, b in np.argwhere(known)))
    settings = Embedding(algorithm="svd", width=6)
    vectors = embed(graph, settings, 0).vectors
    links = vectors[:, :3] @ vectors[:, 3:].T
    assert (links > links.T + 0.4)[leads & ~known].all()
    np.testing.assert_array_equal(vectors, embed(graph, settings, 0).vectors)


def test_line_draws_edges_by_weight_and_negatives_by_degree(monkeypatch):
    groups, rates = drawn(monkeypatch, graph_of(("a", "b", 6), ("b", "a", 3), ("b", "c", 1)), LINE)
    counts = np.zeros((3, 3))
    np.add.at(counts, (groups.centres[..., 0], groups.contexts[..., 0] - 3), 1)
    np.testing.assert_allclose(
        11 * counts / counts.sum(), [[0, 6, 0], [3, 0, 1], [0, 1, 0]], atol=0.06
    )
    negatives, degrees = groups.contexts[..., 1:].ravel() - 3, np.array([9, 10, 1]) ** 0.75
    np.testing.assert_allclose(
        np.bincount(negatives) / len(negatives), degrees / degrees.sum(), atol=0.005
    )
    assert groups.pairs[0, 0, 0].tolist() == [1, -1, -1, -1, -1, -1]
    np.testing.assert_allclose(rates[rates > 0], np.linspace(0.025, 0, 516, endpoint=False))


def test_walks_ignore_direction_weight_and_loops(monkeypatch):
    graph = graph_of(("a", "b", 99), ("b", "a", 1), ("c", "a", 1), ("a", "a", 5))
    groups, _ = drawn(monkeypatch, graph, dataclasses.replace(DEEPWALK, walks=200, epochs=1))
    walks = groups.centres.reshape(-1, 40)[:600]
    assert (np.sort(walks[:, 0].reshape(200, 3)) == [0, 1, 2]).all()
    counts = np.zeros((3, 3))
    np.add.at(counts, (walks[:, :-1], walks[:, 1:]), 1)
    np.testing.assert_allclose(
        counts / counts.sum(1)[:, None], [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]], atol=0.02
    )
    true, negative = groups.pairs.clip(0).sum(3), groups.pairs.clip(max=0).sum(3)
    np.testing.assert_allclose(negative, -5 * true)
    assert true.reshape(-1, 40)[:600, 5:-5].mean() == pytest.approx(6, abs=0.1)
    assert not true.reshape(-1, 40)[600:].any()


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 5)), min_size=1, max_size=15))
def test_windows_form_after_thinning(places):
    kept, reach = map(np.array, zip(*places, strict=True))
    left = list(enumerate(np.flatnonzero(kept)))
    want = {(i, j) for (n, i), (m, j) in itertools.permutations(left, 2) if abs(n - m) <= reach[i]}
    assert set(zip(*deepwalk.window_pairs(kept, reach).nonzero(), strict=True)) == want


# Two splits of DeepWalk's vectors score within about a point of the mean that the manual reports.
@pytest.mark.parametrize(("algorithm", "least"), [("deepwalk", 63), ("line", 52)])
def test_wiki_pages_are_classified_as_published(real_data, algorithm, least, monkeypatch):
    # In a process whose compiler optimises.
    monkeypatch.delenv("XLA_FLAGS")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(wiki_micro_f1, (real_data, algorithm, 0, 2))[0] >= least


@pytest.mark.parametrize(
    "settings",
    [dataclasses.replace(LINE, samples=200_000), dataclasses.replace(DEEPWALK, walks=400)],
)
def test_embedding_that_is_stopped_again_and_again_ends_the_same(settings, tmp_path, monkeypatch):
    graph, snapshots = (
        graph_of(("a", "b", 3), ("b", "c", 1), ("c", "a", 2)),
        Snapshots(tmp_path, 10),
    )
    want = embed(graph, settings, 0).vectors
    monkeypatch.setattr(hosts, "must_stop", lambda: True)
    for stops in range(40):
        with contextlib.suppress(Stopped):
            got = embed(graph, settings, 0, snapshots).vectors
            break
        if stops == 1:
            flip_a_byte(largest_file(tmp_path))
    assert stops > 3
    np.testing.assert_array_equal(got, want)
