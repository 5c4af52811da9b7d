"""Seq2Seq and IE+GA against PyTorch's cells and loops over their equations in NumPy."""

import jax
import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from coins_jax import layouts
from coins_jax.core.nn import parameters
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.data.conceptnet import Triple
from coins_jax.decoding.baselines import write_ending
from coins_jax.inputs import lexicon
from coins_jax.inputs.lexicon import END, START, UNKNOWN, Lexicon
from coins_jax.layouts import unpad
from coins_jax.models.recurrent import IEGA, Context, Objective, RecurrentConfig, Rows, Seq2Seq

CONFIG = RecurrentConfig(12, 14, embedding=5, width=6, layers=2, dropout=0, dtype="float32")
TRIPLES = [[3, 3, 12, 4], [3, 3, 13, 9], [5, 6, 12, 7], [8, 8, 13, 3], [8, 8, 12, 5], [8, 8, 12, 4]]
LEXICON = Lexicon("abcdefghijkl", ["IsA", "PartOf"], TRIPLES)
# The second story is a sentence shorter.
STORIES = [[[3, 4, 8], [5, 3], [8, 9, 10, 3], [7, 11]], [[8], [4, 3, 5], [6, 6, 9]]]


def params_of(network):
    return large_random_params(parameters.shapes(network, CONFIG))


def torch_cell(params):
    def tensor(array):
        return torch.tensor(np.array(array))

    if "gates" in params:
        kernel, bias = params["gates"]["kernel"], params["gates"]["bias"]
        cell = torch.nn.LSTMCell(len(kernel) - 6, 6)
        parts = kernel[:-6].T, kernel[-6:].T, bias + np.repeat([0, 1, 0, 0], 6), 0 * bias
    else:
        cell = torch.nn.GRUCell(len(params["input"]["kernel"]), 6)
        parts = [params[n][kind].T for kind in ("kernel", "bias") for n in ("input", "hidden")]
    cell.load_state_dict(dict(zip(cell.state_dict(), map(tensor, parts), strict=True)))
    return cell.requires_grad_(False)


def step(stack, states, x):
    x = torch.tensor(x, dtype=torch.float32)
    for at, params in stack.items():
        states[at] = torch_cell(params)(x, states[at])
        x = states[at][0] if "gates" in params else states[at]
    return x.numpy()


def attend(o, keys, values):
    return softmax(np.array(keys) @ o) @ np.array(values)


def seq2seq(p, sentences):
    """The log-probabilities before each word of the ending, and after it."""
    states, table, fed = [None, None], p["token_table"], np.zeros(6)
    h = np.array([step(p["encoder"], states, table[w]) for s in sentences[:-1] for w in s])
    found = []
    for word in (START, *sentences[-1]):
        o = step(p["decoder"], states, np.r_[table[word], fed])
        fed = np.tanh(np.r_[attend(o, h @ p["keys"]["kernel"], h), o] @ p["joined"]["kernel"])
        found.append(log_softmax(fed @ p["logits"]["kernel"] + p["logits"]["bias"]))
    return [found]


def graph_vector(p, word):
    table, triples = p["token_table"], [t[1:] for t in TRIPLES if t[0] == word]
    ends = [np.r_[table[h], table[t]] for h, _, t in triples]
    scores = [
        (table[r] @ p["relation"]["kernel"]) @ np.tanh(end @ p["ends"]["kernel"])
        for (_, r, _), end in zip(triples, ends, strict=True)
    ]
    return softmax(scores) @ np.array(ends) if triples else np.zeros(10)


def ie_ga(p, sentences):
    """As `seq2seq`, for each sentence but the first."""
    states, table = [None, None], p["token_table"]
    w = {
        name: part["kernel"]
        for name, part in p.items()
        if isinstance(part, dict) and "kernel" in part
    }
    read = sentences[0]
    ys, found = [step(p["encoder"], states, table[word]) for word in read], []
    for sentence in sentences[1:]:
        before, gs = np.array(ys), np.array([graph_vector(p, word) for word in read])
        read, ys = [START, *sentence], [np.zeros(6)]
        for word in read:
            o = step(p["decoder"], states, np.r_[table[word], ys[-1]])
            c_y = attend(o, before @ w["word_keys"], before)
            c_g = attend(o, gs @ w["graph_keys"], gs @ w["graph_values"])
            ys.append(
                np.r_[np.r_[o, c_y] @ w["with_words"], np.r_[o, c_g] @ w["with_graph"]]
                @ w["joined"]
            )
        ys = ys[1:]
        found.append([log_softmax(y @ w["logits"] + p["logits"]["bias"]) for y in ys])
    return found


def context(network):
    given = [[np.concatenate(s[:-1])] if network is Seq2Seq else s[:-1] for s in STORIES]
    words = np.stack([layouts.stack(parts, (len(given[0]), 10)) for parts in given])
    return Context(words, LEXICON.triples[words])


NETWORKS = pytest.mark.parametrize(("network", "reference"), [(Seq2Seq, seq2seq), (IEGA, ie_ga)])


def test_graph_attention_matches_numpy():
    params = params_of(IEGA)
    found = parameters.bind(IEGA, CONFIG, jax.device_put(params)).graph_vectors(
        LEXICON.triples[:12]
    )
    np.testing.assert_allclose(found, [graph_vector(params, word) for word in range(12)], atol=1e-6)


@NETWORKS
def test_losses_match_the_reference(network, reference):
    params, given = params_of(network), context(network)
    weights = np.arange(1, given.words.shape[1] + 1, dtype=np.float32)[None].repeat(2, 0)
    rows = Rows(given, layouts.stack([story[-1] for story in STORIES], (2, 4)), weights)
    want = []
    for story in STORIES:
        found = reference(params, story)
        pairs = zip(found, story[-len(found) :], strict=True)
        nll = [-np.array(steps)[range(len(steps)), [*words, END]].sum() for steps, words in pairs]
        want.append(nll[:-1] @ weights[0, : len(nll) - 1] + nll[-1] * weights[0, -1])
    loss = jax.jit(Objective(network, CONFIG))
    np.testing.assert_allclose(loss(params, rows, None), want, 1e-5)
    assert not loss(params, jax.tree.map(np.zeros_like, rows), None).any()


@NETWORKS
def test_a_wide_beam_finds_the_best_ending(network, reference):
    params = params_of(network)
    model = parameters.bind(network, CONFIG, jax.device_put(params))
    written = np.asarray(write_ending(model, context(network), limit=2, beam=81))

    def mean_score(story, ending):
        steps = np.array(reference(params, [*story[:-1], ending])[-1])
        return steps[range(len(steps)), [*ending, END]].mean()

    endings = [[a, *b] for a in range(3, 12) for b in ([], *([word] for word in range(3, 12)))]
    assert unpad(written[1]).tolist() == max(endings, key=lambda e: mean_score(STORIES[1], e))


def test_the_lexicon_keeps_frequent_words_and_ten_triples_of_each():
    text = "Tom's dogs didn't bark, so he said \"well done\" to a ten-year-old."
    triples = [Triple("dog", "RelatedTo", tail) for tail in ["cat", "dog", *text.lower().split()]]
    triples += [
        Triple("dog", "IsA", tail) for tail in ["bark", "so", "he", "said", "to", "a", "old"]
    ]
    found = Lexicon(**lexicon.build([text], 100, triples * 2))
    assert found.decode(found.encode(text)) == text
    assert found.encode("cat").tolist() == [UNKNOWN]
    head, relation, tail = found.triples[found.ids["dogs"]].T
    assert [found.words[n] for n in tail] == [
        "dogs",
        "so",
        "he",
        "said",
        "to",
        "a",
        "bark",
        "so",
        "he",
        "said",
    ]
    assert ({*head}, {*relation}) == ({found.ids["dogs"]}, {found.entries - 2, found.entries - 1})
    assert lexicon.build(["b a b c c"], 5, None)["words"][3:] == ["b", "c"]
