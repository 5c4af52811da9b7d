import collections
import csv
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coins_jax.core.errors import UserError
from erec_jax.data.records import Pair
from erec_jax.graph import edge_files
from erec_jax.graph.edge_files import read_graph
from erec_jax.graph.edges import count_verb_edges, write_edges
from erec_jax.graph.vectors import Vectors, read_vectors

WANT = {("drop", "break"): 5, ("break", "cry"): 1.5}


def edges(graph):
    matrix = graph.weights.tocoo()
    found = zip(matrix.row, matrix.col, matrix.data, strict=True)
    return {(graph.names[cause], graph.names[effect]): count for cause, effect, count in found}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="graph.txt"):
        (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "text",
    [
        "drop\tbreak\t2\nbreak\tcry\t1.5\ndrop\tbreak\t3\n",
        "\ufeffdrop  break 5 \r\n\r\n break cry\t15e-1",
        "# made today\n# cause effect\ndrop, break, 5\n,,\nbreak, cry, 1.5\n",
        'My graph;;;\n;;;\nCount;Note;Effect;Cause\n5;"a;b";break;drop\n1.5;;"cry";break\n',
        '"source"\t"target"\t"weight"\n"drop"\t"break"\t5\n"break"\t"cry"\t1.5\n',
        "drop->break\t5\t0.1\t0.2\nbreak->cry\t1.5\t0.3\t1e-05\n",
    ],
)
def test_layouts_give_the_same_graph(saved, text):
    assert edges(read_graph(saved(text))) == WANT


def test_pgr_ids_become_their_tokens(saved):
    graph = saved("0 1 2.0\n1 10 0.5\n")
    found = read_graph(graph, saved("0 knock_subj\n1 open_subj\n10 go in_obj\n7 x\n", "ids.txt"))
    assert edges(found) == {("knock_subj", "open_subj"): 2, ("open_subj", "go in_obj"): 0.5}
    with pytest.raises(UserError, match="lacks the node '10'"):
        read_graph(graph, saved("0 a\n1 b\n", "ids.txt"))


def test_rows_with_two_arrows_are_left_out_and_counted(saved):
    path = saved("a->b\t1\t0\t0\n->->b\t9\t0\t0\nb->c\t2\t0\t0\n")
    with mock.patch.object(edge_files.logger, "warning") as warning:
        assert edges(read_graph(path)) == {("a", "b"): 1, ("b", "c"): 2}
    assert warning.call_args.args[2] == 1


AWKWARD = [
    "NA",
    "null",
    "007",
    "7",
    "1e3",
    "cause",
    "effect",
    "#",
    "Drop",
    "drop",
    "é",
    'a"b',
    "x y",
    "p->q",
]


@given(
    st.lists(st.tuples(*[st.sampled_from(AWKWARD)] * 2, st.integers(1, 2**40)), min_size=1),
    st.sampled_from("\t,"),
)
def test_names_survive_exactly_and_repeats_are_summed(tmp_path_factory, rows, delimiter):
    path, want = tmp_path_factory.getbasetemp() / "names.txt", collections.Counter()
    rows = [("cause", "effect", 1), ("a", "b", 1), *rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        quoting = {"quoting": csv.QUOTE_NONE, "quotechar": None} if delimiter == "\t" else {}
        csv.writer(file, delimiter=delimiter, **quoting).writerows(rows)
    for cause, effect, count in rows:
        want[cause, effect] += count
    with mock.patch.object(edge_files, "BLOCK", 40):
        assert edges(read_graph(str(path))) == want


@pytest.mark.parametrize("block", [2**20, 1])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c\td", "3 cells"),
        ("c\td\t1\t2", "3 cells"),
        ("c\td\tmany", "as a number"),
        ("c\td\t-1", "as a number"),
        ("c\td\tnan", "as a number"),
        ("\td\t1", "a name of 1 to"),
        ("c\udce9\td\t1", "not UTF-8"),
    ],
)
def test_a_bad_edge_is_named_by_its_line(saved, monkeypatch, line, message, block):
    monkeypatch.setattr(edge_files, "BLOCK", block)
    with pytest.raises(UserError, match=rf"graph\.txt:42: .*{message}"):
        read_graph(saved("a\tb\t1\n\n" * 20 + f"b\tc\t2\n{line}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no edges"),
        ("cause,effect\n", "no edges"),
        ("effect,count\na,3\n", ":1: this header lacks an end"),
        ("from,to,year\na,b,2020\n", "none named count"),
    ],
)
def test_files_without_a_clear_graph_are_refused(saved, text, message):
    with pytest.raises(UserError, match=message):
        read_graph(saved(text))


def test_a_verb_graph_counts_the_pairs_that_join_two_verbs():
    pairs = [
        Pair("She slipped and fell.", "She cried and cried."),
        Pair("He fell.", "He cried."),
        Pair("Rain.", "They ran."),
    ]
    summary = write_edges(*count_verb_edges(pairs, "textblob"), file := io.StringIO())
    assert file.getvalue() == "fall\tcry\t2\nslip\tcry\t1\n"
    assert summary == {"pairs_with_verbs_on_both_sides": 2, "nodes": 3, "edges": 2}


def test_stored_vectors_come_back_bit_for_bit(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(len(AWKWARD), 8))
    want = Vectors(AWKWARD, np.float32(matrix / np.linalg.norm(matrix, axis=1)[:, None]), ["z"])
    with (tmp_path / "vectors").open("wb") as file:
        want.write(file)
    got = read_vectors(tmp_path / "vectors")
    assert (got.names, got.left_out) == (AWKWARD, ["z"])
    np.testing.assert_array_equal(got.vectors, want.vectors)


@pytest.mark.parametrize("header", ["2 2\r\n", ""])
def test_word2vec_text_loads_at_unit_length(saved, header):
    found = read_vectors(saved(f"{header}007 3 4 \r\n\r\ngive up\t0.0\t-2e-3\r\n"))
    assert found.names == ["007", "give up"]
    np.testing.assert_allclose(found.vectors, [[0.6, 0.8], [0, -1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 2\na 1 2\n", "holds 1 vectors, not 3"),
        ("a 1 2\nb 1\n", ":2: not a vector"),
        ("a 1 2\nb 0.1 0.2 0.3\n", ":2: more than 2"),
        ("a 1 2\na 3 4\n", "'a' has two"),
        ("a 1 2\nb nan 4\n", "'b' is not finite"),
    ],
)
def test_bad_vectors_are_refused(saved, text, message):
    with pytest.raises(UserError, match=message):
        read_vectors(saved(text))


def test_pickles_and_newer_formats_are_never_loaded(tmp_path):
    path = tmp_path / "v.npz"
    np.savez(path, names=np.array(["a"], object), vectors=np.ones((1, 2)))
    with pytest.raises(UserError, match="no pickles"):
        read_vectors(path)
    np.savez(path, format_version=2)
    with pytest.raises(UserError, match="format version 2; upgrade"):
        read_vectors(path)
