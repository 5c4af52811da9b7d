import pytest
from hypothesis import given
from hypothesis import strategies as st

from coins_jax.core.text.sentences import Break, clean, detokenize, split_into, split_sentences

WORDS = ["Ann", "ran", "She", "I", "Mr.", "off.", "off,", '"No!"', '"', ".", "3.50", " ", "\t"]
TEXTS = st.lists(st.sampled_from(WORDS)).map(" ".join) | st.text()


def test_clean_removes_what_cannot_be_seen():
    assert clean("\ufeff A\u00a0 cafe\u0301\u200b\n opened. ") == "A café opened."


@pytest.mark.parametrize(
    ("spaced", "plain"),
    [
        ("At last , Mr . Oke didn't win !", "At last, Mr. Oke didn't win!"),
        ("By 4 :15 it cost $70 ,500 ( 5 % more ) .", "By 4:15 it cost $70,500 (5% more)."),
        ('She wrote " yes " and then " no . "', 'She wrote "yes" and then "no."'),
    ],
)
def test_detokenize(spaced, plain):
    assert detokenize(spaced) == detokenize(plain) == plain


@pytest.mark.parametrize(
    "marked",
    [
        "Mr. Smith paid $3.50 for it.|Was it good?|No!",
        "J. K. Oke joined the U.S. Navy.|He saw the Dr.|She was kind.",
        "Bo got an A.|Ann came at 5 p.m. on Monday.|Bo left at 6 p.m.|Ann stayed.",
        'Ann said, "Stop. Come here."|Bo came.',
        "Ann said, \u201cStop. Come here.\u201d|\u201cWhy?\u201d he asked.",
        '"Run!" Ann said.|Bo waited... and waited.',
        '"Is she gone?" Bo asked quietly.|"Yes!" Aunt May softly replied to him.',
        'Ann asked, "Is she gone?"|Bo said yes.|"Stop."|Cy said nothing.',
        "He took the No. 9 bus.|See vol. 2 of it.|She said no.|9 people left.",
        "Nia opened the hive .|\u201c She is gone , \u201d she said .|$ 5 was lost .",
        'Nia ran .|" Stop ! "|Bo won. \U0001f389|- He left.',
        "1. Nia kept bees.|2. One hive fell quiet.|It was hive 3.|She left.",
        "ann ran.|bo hid. .|3 cats watched",
    ],
)
def test_split_sentences(marked):
    assert split_sentences(marked.replace("|", " ")) == marked.split("|")


@pytest.mark.parametrize(
    "marked",
    [
        "Ann and I ran home|She hid, as did Bo.",
        "The kettle was cold,|bo lit the stove.",
        'They called him "chief."|he liked the name.',
        "Ann ran.|Bo hid. x.",
    ],
)
def test_a_known_count_settles_doubtful_breaks(marked):
    assert split_into(marked.replace("|", " "), 2) == marked.split("|")


def test_a_known_count_is_not_forced():
    assert len(split_into("Ann ran. Bo hid. Cy slept.", 2)) == 3
    assert len(split_into("Then, she iced the cake.", 2)) == 1
    assert len(split_into("When it was cool, she iced it.", 2, Break.POSSIBLE)) == 1


@given(TEXTS, st.integers(1, 5))
def test_splitting_loses_nothing(text, count):
    for sentences in (split_sentences(text), split_into(text, count)):
        assert all(sentences)
        assert " ".join(sentences) == clean(text)
