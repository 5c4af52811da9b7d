"""Files as people have them give the clean file's result, or a message that names the cause."""

import gzip
import io
import json
import os
import tarfile
import zipfile
from unittest import mock

import bucket
import numpy as np
import pandas as pd
import pytest
from runs import Process

STORIES = [
    ["Nia kept bees.", 'Bo said "Look, there."', "She lifted the lid."],
    ["It rained.", "We hid, shivering.", "It stopped."],
]
A, B = map(" ".join, STORIES)
END = "<|endoftext|>"
FRAME = pd.DataFrame({"story": STORIES})
EDGE = {"cause": "rain", "effect": "flood", "count": 1.0}
PAIR = {"cause": "The cup fell.", "effect": "It broke."}


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def archived(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("[Content_Types].xml", "<Types/>")
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("stories.txt"))
    return file.getvalue()


@pytest.fixture
def check(command, tmp_path):
    def run(system, content, *flags, name="data", status=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        printed = command(system, "check", f"--input={tmp_path / name}", *flags, status=status)
        return printed if status else json.loads(printed)

    return run


PROSE = {
    "numbered": f"1. {A}\n2. {B}\n",
    "numbered past a thousand": f"1999) {A}\n2000) {B}\n",
    "bullets": f"- {A}\n- {B}\n",
    "end tokens between": f"{A}\n{END}\n{B}\n{END}\n",
    "end tokens around": f"<|startoftext|>{A}{END}\n<|startoftext|>{B}{END}\n",
    "end tokens in one line": f"{A}{END}{B}{END}",
    "a sentence a line": f"\n{END}\n".join(map("\n".join, STORIES)),
    "rules between": "\n-----\n".join(map("\n".join, STORIES)),
    "titles": f"Bees\n{A}\n\n\nA Wet Day\n{B}\n",
    "one column": f"{quoted(A)}\n{quoted(B)}\n",
    "a column text": f"text\n{quoted(A)}\n{quoted(B)}\n",
    "a key text": "".join(json.dumps({"text": text + END}) + "\n" for text in (A, B)),
    "printed lists": FRAME.to_csv(),
    "printed arrays": FRAME.map(np.array).to_csv(),
    "a JSON array": FRAME.to_json(orient="records", indent=2),
    "an array of texts": json.dumps([A, B]),
    "Parquet": FRAME.to_parquet(),
    "short rows": "sentence1;sentence2;sentence3;sentence4\n"
    + "\n".join(";".join(map(quoted, story)) for story in STORIES),
}


@pytest.mark.parametrize("form", PROSE)
def test_stories_and_their_pairs(check, form):
    found = check("coins", PROSE[form])
    assert (found["stories"], found["first"]["story"]) == (2, STORIES[0])
    assert found["sentences_a_story"] == {"least": 3, "median": 3, "most": 3}
    pairs = check("erec", PROSE[form], "--task=sct", "--kind=pairs")
    assert (pairs["pairs"], [*pairs["first"].values()]) == (4, STORIES[0][:2])


@pytest.mark.parametrize("printed", [json.dumps, repr])
def test_a_list_of_rules_in_a_cell(check, printed):
    rules = ["Someone_A's bees leave >Causes> Someone_A is sad", "A >Enables> B"]
    found = check("coins", f"story,sentence,effect\n{quoted(A)},1,{quoted(printed(rules))}\n")
    assert found["first"]["effect"] == rules


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("id_1,id_2\n0,1\n1,2\n", {"cause": "0", "effect": "1", "count": 1}),
        ("word1\tword2\nrain\tflood\nsun\tburn\n", EDGE),
        ("x;y;n\nrain;flood;1\nsun;burn;2\n", EDGE),
        (",source,target\n0,rain,flood\n1,sun,burn\n", EDGE),
        ("rain flood {}\nsun burn {}\n", EDGE),
        ("rain flood {'weight': 2.5}\nsun burn {'kind': 'x'}\n", EDGE | {"count": 2.5}),
        (pd.DataFrame([EDGE] * 2).to_parquet(), EDGE),
    ],
    ids=range(7),
)
def test_edges(check, content, first):
    found = check("erec", content)
    assert (found["edges"], found["first"]) == (2, first)


def test_a_header_of_pairs_is_understood_or_refused(check):
    found = check("erec", "result\treason\nit broke\tthe cup fell\nwe hid\tit rained\n")
    assert (found["pairs"], found["first"]) == (2, PAIR)
    unknown = "after\tbefore\nit broke\tthe cup fell\nwe hid\tit rained\n"
    assert ":1: unknown header" in check("erec", unknown, status=1)


def test_story_cloze_as_the_hub_has_it(check):
    row = {"story_id": "a"} | {f"input_sentence_{n}": f"Step {n} came." for n in range(1, 5)}
    row |= {"sentence_quiz1": "It broke.", "sentence_quiz2": "It held.", "answer_right_ending": 2}
    for content in (pd.DataFrame([row]).to_csv(index=False), pd.DataFrame([row]).to_parquet()):
        first = check("erec", content)["first"]
        assert (first["sentence4"], first["choice2"], first["answer"]) == (
            "Step 4 came.",
            "It held.",
            2,
        )


def test_a_zero_vector_is_left_out(check):
    found = check("erec", "<pad> 0 0\nrain 3 4\n", "--kind=vectors")
    assert (found["vectors"], found["first"]) == (1, "rain")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", archived("zip"), "xlsx; save it as CSV"),
        ("a.tar.gz", archived("tar"), "a tar archive; unpack it"),
        ("a.bin", b"1 2\nrain " + np.float32([1, 2]).tobytes(), "word2vec's binary format"),
        ("a.pkl", b"\x80\x04\x95\x00", "a pickle"),
        ("a.parquet", FRAME.to_parquet()[:-9], "damaged Parquet"),
        ("a", '{"story": ' + "[" * 5000 + "]" * 5000 + "}", ":1: JSON nested over"),
        ("a", '{"story": ' + "[" * 400_000, "a:1: "),
        ("a", '{"id": ' + "9" * 5000 + "}", ":1: a number of thousands of digits"),
        ("a", '{"story": "\\ud83d"}', ":1: holds half a character"),
        ("a.gz", gzip.compress(b"\n" * 2**27, 1), "unpacks to over 100 times its size"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("system", ["coins", "erec"])
def test_what_cannot_be_read_is_named(check, system, name, content, message):
    assert message in check(system, content, name=name, status=1)


def test_endless_gaps_are_refused(check):
    assert "over 1,000 missing" in check("coins", "It began. " + "[MASK:100]" * 2000, status=1)


def test_a_bucket_is_not_handed_to_tensorflow_where_that_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    program = (
        "from coins_jax.core.io import files; path = files.named('gs://bucket/a'); "
        "files.write_json(path, 1); print(len(files.digests([path])[0]))"
    )
    (tmp_path / "main.py").write_text(program)
    env = {"PYTHONPATH": str(tmp_path)}
    with bucket.serve(), mock.patch.dict(os.environ):
        os.environ.pop("EPATH_USE_TF", None)
        with Process("tests/bucket.py", tmp_path / "main.py", env=env) as process:
            assert process.ends_with(0).split()[-1] == "64"
