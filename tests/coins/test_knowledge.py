"""ConceptNet, ATOMIC and Open Mind Common Sense in their published and their typed forms."""

import gzip
import json

import pytest

from coins_jax.core.errors import UserError
from coins_jax.data.conceptnet import Triple, read_conceptnet
from coins_jax.data.knowledge import read_atomic, read_omcs

TRIPLES = [Triple("knife", "UsedFor", "cutting"), Triple("desires", "RelatedTo", "ice cream")]
FACTS = {"dataset": "/d/conceptnet/4/en", "surfaceText": "*[[A knife]] is for [[cutting]]"}


def dumped(relation, head, tail, facts):
    return f"/a/[{relation}/,{head}/,{tail}/]\t{relation}\t{head}\t{tail}\t{json.dumps(facts)}\n"


DUMP = "".join(
    [
        *[dumped("/r/Antonym", "/c/ab/x", "/c/ab/y", {})] * 40,
        dumped("/r/UsedFor", "/c/en/knife/n", "/c/en/cutting", FACTS),
        dumped("/r/Synonym", "/c/en/knife", "/c/fr/couteau", {}),
        dumped("/r/ExternalURL", "/c/en/knife", "http://example.org/c/en/knife", {}),
        dumped("/r/RelatedTo", "/c/en/desires", "/c/en/ice_cream", {}),
    ]
)
FORMS = [
    DUMP,
    "UsedFor\tknife\tcutting\nRelatedTo\tdesires\tice cream\n",
    "UsedFor\tknife\tcutting\t1.5\nRelatedTo\tdesires\tice cream\t1\n",
    "knife /r/UsedFor cutting\ndesires /r/RelatedTo ice_cream\n",
    "\ufeffMy triples\r\nHead;Relation;Tail\r\nKnife;usedfor;cutting\r\n;;\r\n"
    'desires;RELATEDTO;"ice cream"\r\n',
]


def saved(tmp_path, text):
    (path := tmp_path / "file.txt").write_bytes(text.encode())
    return str(path)


@pytest.mark.parametrize("text", FORMS, ids=range(len(FORMS)))
def test_conceptnet_reads_alike_in_each_form(text, tmp_path):
    assert [each._replace(source="") for each in read_conceptnet(saved(tmp_path, text))] == TRIPLES


def test_the_dump_reads_as_it_is_published_and_a_cut_download_is_refused(tmp_path):
    (path := tmp_path / "assertions.csv.gz").write_bytes(packed := gzip.compress(DUMP.encode()))
    knife, _ = read_conceptnet(str(path))
    assert (knife.sentence, knife.source) == (
        "Knife is used for cutting.",
        "A knife is for cutting",
    )
    path.write_bytes(packed[:-20])
    with pytest.raises(UserError, match="ended before"):
        list(read_conceptnet(str(path)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IsA,dog,pet\nFears,dog,thunder\n", ":2: not a triple"),
        ("Fears,dog,thunder\nIsA,dog,pet\n", ":1: not a triple"),
        ("IsA,dog,pet\nIsA,cat,small, furry pet\n", ":2: not a triple"),
        ("IsA,dog,pet\nIsA,,pet\n", ":2: the head or the tail is empty"),
        ("Just some text.\n", "holds no English triples"),
    ],
)
def test_bad_triples_are_refused_by_line(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        list(read_conceptnet(saved(tmp_path, text)))


def test_atomic_becomes_sentences(tmp_path):
    text = 'Event,xWant,oReact\nPersonX naps,"[""to get up"", ""NONE""]",[]\nPersonX sings.,,glad\n'
    assert list(read_atomic(saved(tmp_path, text))) == [
        "PersonX naps. PersonX then wants to get up.",
        "PersonX sings. Others then feel glad.",
    ]
    with pytest.raises(UserError, match=":2: bad list"):
        list(read_atomic(saved(tmp_path, "event,xWant\nPersonX naps,[to get up]\n")))


@pytest.mark.parametrize(
    "text",
    [
        '"Ice is cold\r\n\r\nA book has text.\r\n',
        'text\tlanguage_id\n"Ice is cold\ten\nEis\tde\nA book has text.\ten\n(3 rows)\n',
        'Text;Score\n"""Ice is cold";1\nA book has text.;2\n',
    ],
)
def test_omcs_reads_alike_in_each_form(text, tmp_path):
    assert list(read_omcs(saved(tmp_path, text))) == ['"Ice is cold', "A book has text."]


def test_the_published_files_read_whole(real_data):
    names = "cn100k_train.txt", "triples_shrink.txt", "assertions.csv"
    counts = [len(list(read_conceptnet(str(real_data / "conceptnet" / name)))) for name in names]
    assert counts == [100_000, 16_652, 96]
    # Of 79,600 values 13,107 say "none", and a few are blank.
    assert 66_400 < len(list(read_atomic(str(real_data / "atomic")))) <= 79_600 - 13_107


def test_named_columns_of_triples_come_in_any_order(tmp_path):
    (file := tmp_path / "t.csv").write_text("Tail;note;HEAD;Relation\ncutting;ok;knife;UsedFor\n")
    assert [each.sentence for each in read_conceptnet(str(file))] == ["Knife is used for cutting."]
