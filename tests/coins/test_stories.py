import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coins_jax.core.errors import UserError
from coins_jax.core.text.sentences import clean
from coins_jax.data.records import Story
from coins_jax.data.stories import read_prompts, read_stories, story_to_json, with_task_gap

FIVE = ("Ann baked.", "It rose, slowly.", 'Bo said "Yum."', "Mr. Oke came.", "All ate.")
PROSE = " ".join(FIVE)
CSV = 'Ann baked.,"It rose, slowly.","Bo said ""Yum.""",Mr. Oke came.,All ate.'
TSV = 'Ann baked.\tIt rose, slowly.\t"Bo said ""Yum."""\tMr. Oke came.\tAll ate.'
NSC = 'Ann baked. It rose, slowly. [MASK] All ate.\tBo said "Yum." Mr. Oke came.'
POST = 'Ann baked .\tIt rose , slowly .\tBo said " Yum . "\tMr . Oke came .'
HEADER = "sentence1,sentence2,sentence3,sentence4,sentence5"


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="s.txt"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("lines", "name", "missing"),
    [
        ([f"storyid,storytitle,{HEADER}", f"x1,Cake,{CSV}"], "x1", ()),
        (["Stories", f"{HEADER},Sentence 6", f"{CSV},"], "s.txt:3", ()),
        (["id\tstory", f"x1\t{PROSE}"], "x1", ()),
        ([TSV], "s.txt:1", ()),
        ([CSV], "s.txt:1", ()),
        (["", f" {PROSE}\t"], "s.txt:2", ()),
        ([NSC], "s.txt:1", (2, 3)),
        (['"' + NSC.replace('"', '""').replace("\t", '"\t"') + '"'], "s.txt:1", (2, 3)),
        ([json.dumps({"id": 0, "story": PROSE})], "0", ()),
        ([json.dumps({"story": FIVE, "missing": [5, 2]})], "s.txt:1", (1, 4)),
    ],
)
def test_every_layout_gives_the_same_story(write, lines, name, missing):
    path = write(*lines)
    (story,) = read_stories(path)
    assert story == Story(name, FIVE, missing)
    assert story.where == f"{path}:{len(lines)}"


def test_prose_is_not_taken_for_a_table(write):
    (story,) = read_stories(write("Ann liked its premise, story, and cast. Bo left, bored."))
    assert len(story.sentences) == 2


@pytest.mark.parametrize("named", ["a.post", "a.response", "a", "."])
def test_a_seg_pair_is_read_once_however_it_is_named(write, tmp_path, named):
    write(POST, name="a.post")
    write("All ate .", name="a.response")
    assert read_stories(str(tmp_path / named)) == [Story("a.post:1", FIVE, (4,))]


def test_seg_endings_are_optional_only_in_prompts(write):
    post = write(POST, name="a.post")
    assert list(read_prompts(post, "seg")) == [Story("a.post:1", (*FIVE[:4], ""), (4,))]
    with pytest.raises(UserError, match="post:1: sentence 5 is not given"):
        read_stories(post)
    write("All ate .", "None ate .", name="a.response")
    with pytest.raises(UserError, match=r"1 stories, but a\.response has 2"):
        read_stories(post)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "holds no stories"),
        ([HEADER], "holds no stories"),
        ([HEADER, "A b.,,C d.,E f.,G h."], ":2: sentence 2 is not given"),
        ([HEADER, "A b.,[MASK],C d.,E f.,G h."], ":2: .*leave missing sentences empty"),
        (["sentence1,sentence3", "A b.,C d."], ":2: has sentence1, sentence3"),
        ([CSV, CSV, "A b.,C, d.,E f."], ":3: a sentence is split"),
        ([f"x1\t{TSV}"], ":1: column 1 does not hold a sentence"),
        (["first\tsecond", "A b.\tC d.", "E f.\tG h."], ":1: this row does not hold a sentence"),
        (["Ann baked. [MASK] All ate."], ":1: sentence 2 is not given"),
        (["Ann baked. [MASK] All ate.\tBo came."], ":1: 2 sentences are missing but 1"),
        (FIVE, ":1: .* is not a story of two or more sentences"),
        (["story,selected_sentence,1_generalNL"], ":1: this is a table of GLUCOSE"),
        (["InputStoryid,InputSentence1,InputSentence2"], ":1: this is a table of Story Cloze"),
        (['{"premise": "Ann fell."}'], ':1: no "story" among'),
        (['{"story": ["A b.", "C d."], "missing": [0]}'], ':1: "missing" is'),
        (['{"story": "A b. C d."}', '{"story":'], ":2: bad JSON"),
        (['{"story": "A b. C d."}', "[1]"], ":2: not a JSON object"),
    ],
)
def test_what_is_not_a_whole_story_is_refused(write, lines, message):
    with pytest.raises(UserError, match=message) as error:
        read_stories(write(*lines))
    assert "s.txt" in str(error.value)
    assert "\n" not in str(error.value)


@given(
    st.text(min_size=1),
    st.lists(st.text().map(lambda text: clean(f"a{text}")), min_size=2, max_size=6),
    st.data(),
)
def test_json_round_trips(tmp_path_factory, name, sentences, data):
    missing = data.draw(st.sets(st.integers(1, len(sentences) - 1)))
    story = Story(name, tuple(sentences), tuple(sorted(missing)))
    path = tmp_path_factory.getbasetemp() / "round_trip.jsonl"
    path.write_text(json.dumps(story_to_json(story), ensure_ascii=False), encoding="utf-8")
    assert read_stories(str(path)) == [story]


@pytest.mark.parametrize(
    ("task", "length", "own", "gap"),
    [
        ("nsc", 4, (), (2,)),
        ("nsc", 7, (), (2, 3, 4, 5)),
        ("nsc", 5, (3, 4), (2, 3)),
        ("nsc", 3, (0, 2), (0, 2)),
        ("seg", 2, (), (1,)),
        ("seg", 5, (2, 3), (4,)),
        ("seg", 5, (3, 4), (4,)),
    ],
)
def test_task_gap(task, length, own, gap):
    sentences = ("A b.",) * length
    assert with_task_gap(Story("x", sentences, own), task) == Story("x", sentences, gap)


@pytest.mark.parametrize(("task", "length"), [("nsc", 3), ("seg", 1)])
def test_a_story_too_short_for_its_task_is_refused(task, length):
    with pytest.raises(UserError, match=f"f:7: task {task} needs"):
        with_task_gap(Story("x", FIVE[:length], where="f:7"), task)


@pytest.mark.parametrize("task", ["nsc", "seg"])
def test_prompts_keep_their_own_gaps(write, task):
    path = write("A b. [mask] C d.", NSC, "[MASK:1] A b. [Mask : 2]. C d.[MASK:1]")
    assert [(story.sentences, story.missing) for story in read_prompts(path, task)] == [
        (("A b.", "", "", "C d."), (1, 2)),
        (FIVE, (2, 3)),
        (("", "A b.", "", "", "C d.", ""), (0, 2, 3, 5)),
    ]


def test_prompts_from_a_table(write):
    path = write(HEADER, CSV, "A b.,,C d.,E f.,G h.", "A b.,C d.,E f.,G h.,")
    assert [story.missing for story in read_prompts(path, "nsc")] == [(2, 3), (1,), (2,)]
    assert [story.missing for story in read_prompts(path, "seg")] == [(4,), (1,), (4,)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"A b. [MASK{size} C d.", "from 1 to 100") for size in (":0]", ":101]", ":x]", ":2")),
        ("[MASK:3]", "no sentence is given"),
        ("Ann baked a [MASK] cake.", "inside a sentence"),
        ("A b.\t[MASK]\tC d.", "split into cells"),
        ("A b. [MASK] C d.,E f. G h.", "split into cells"),
        (PROSE, r"add \[MASK\]"),
    ],
)
def test_a_bad_prompt_is_refused_when_it_is_reached(write, line, message):
    prompts = read_prompts(write("A b. [MASK:100]", line), "nsc")
    assert len(next(prompts).missing) == 100
    with pytest.raises(UserError, match=f":2: .*{message}"):
        next(prompts)


@pytest.mark.parametrize(
    ("name", "count", "missing"),
    [("rocstories", 19_632, ()), ("nsc", 9_817, (2, 3)), ("seg/test", 4_081, (4,))],
)
def test_published_files(real_data, name, count, missing):
    stories = read_stories(str(real_data / name))
    assert len(stories) == count
    assert {(len(story.sentences), story.missing) for story in stories} == {(5, missing)}
    if name == "nsc":  # Only its fourth sentences are in lower case, which checks each split.
        assert all(s.sentences[3].islower() and not s.sentences[2].islower() for s in stories)


@pytest.mark.parametrize(
    "name",
    ["copa/copa-dev.xml", "story_cloze/val.csv", "glucose/gpt2_dev", "conceptnet/cn100k_train.txt"],
)
def test_other_published_files_are_refused(real_data, name):
    with pytest.raises(UserError):
        read_stories(str(real_data / name))
