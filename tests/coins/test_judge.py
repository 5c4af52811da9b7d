"""The judge with its real models, on stories that are model-written for these tests."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from runs import read

import coins_jax
from coins_jax.core import process
from coins_jax.core.errors import UserError
from coins_jax.data.records import Story
from coins_jax.evaluation import api, judge_models, judging, sections

START, END = "Ann baked a cake. It smelled good.", "Everyone asked for more."
GOOD = "She took it to the office. Her coworkers each had a slice."
FAULTS = {
    GOOD: [],
    "It smelled good. Her coworkers each had a slice.": [(3, "restates")],
    "It had a lovely smell. Her coworkers each had a slice.": [(3, "restates")],
    "She took it to the office. Nobody wanted a second slice.": [(4, "contradicts")],
    "The goalkeeper dived left. The referee blew his whistle.": [(3, "strays"), (4, "no_bridge")],
}


def marked(middle):
    return f"{START} [[{middle}]] {END}"


def faults(verdict):
    return [(each["position"], each["fault"]) for each in verdict["faults"]]


@pytest.fixture(scope="module", autouse=True)
def models():
    """Loaded once, for commands too."""
    with pytest.MonkeyPatch.context() as patch:
        loaded = api._models()
        for module in ("cli.judge", "evaluation.judge_models"):
            patch.setattr(f"coins_jax.{module}.Models", lambda: loaded)
        yield loaded
    api._models.cache_clear()


@pytest.fixture(scope="module")
def judged():
    return coins_jax.judge(map(marked, FAULTS))


def test_each_fault_is_found_at_its_sentence(judged):
    good, *spoilt = judged["verdicts"]
    assert list(map(faults, judged["verdicts"])) == list(FAULTS.values())
    assert good["score"] > max(each["score"] for each in spoilt)
    assert [judged[name] for name in ("coherent", "restates", "contradicts")] == [20, 40, 20]
    assert judged["intervals"]["restates"][0] < 40 < judged["intervals"]["restates"][1]
    assert "bertscore" not in judged and "follows_rules" not in judged


def test_the_bridge_is_a_difference_of_plain_likelihoods(judged, models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge_models.LANGUAGE)
    model = models._model(judge_models.LANGUAGE, "CausalLM")

    @torch.no_grad()
    def of_ending(before):
        start, end = tokenizer.encode("<|endoftext|>" + before), tokenizer.encode(f" {END}")
        labels = torch.tensor([[-100] * len(start) + end])
        return -len(end) * model(torch.tensor([start + end]), labels=labels).loss.item()

    want = of_ending(f"{START} {GOOD}") - of_ending(START)
    assert judged["verdicts"][0]["bridge"] == pytest.approx(want, abs=1e-3)


def test_bertscore_is_that_of_its_authors(models):
    import bert_score

    scorer = bert_score.BERTScorer(judge_models.OVERLAP, num_layers=17)
    # It asks for the space in a way that transformers 5 ignores.
    scorer._tokenizer = transformers.AutoTokenizer.from_pretrained(
        judge_models.OVERLAP, add_prefix_space=True
    )
    middles = list(FAULTS)[2:]
    want = 100 * scorer.score(middles, [GOOD] * 3)[2]
    assert models.bertscores([(each, GOOD) for each in middles]) == pytest.approx(
        want.tolist(), abs=1e-3
    )


def test_openings_endings_and_empty_sentences():
    found = coins_jax.judge(
        [
            "[[Bo woke up late.]] He ran to the bus stop. The bus had left. [[He had to walk.]]",
            "Bo woke up late. He ran to the bus stop. [[The soup needed more salt.]]",
            {"story": ["Bo woke up late.", "", "The bus had left."], "missing": [2]},
        ]
    )["verdicts"]
    assert faults(found[0]) == []
    assert (3, "strays") in faults(found[1])
    assert faults(found[2]) == [(2, "empty")]


def completion(*steps):
    story = [
        "Ann baked a cake.",
        "It smelled good.",
        "She ate a slice.",
        "She called the police.",
        END,
    ]
    return {
        "story": story,
        "steps": [{"position": at} | step for at, step in enumerate(steps, start=3)],
    }


def test_rules_are_judged_for_their_form_and_for_being_followed():
    effect = [
        "Something_A smells good >Causes/Enables> Someone_A eat(s) Something_A (that is food)",
        "Someone_A bakes >Motivates> someone_A  bakes",
    ]
    cause = ["Someone_A is hungry >Causes>", "Someone_A swims >Enables> Someone_A asks for more"]
    found = coins_jax.judge(completion({"effect": effect}, {"cause": cause}))
    names = "rules_well_formed", "rules_same_sides", "rules_other_direction", "follows_rules"
    assert [found[name] for name in names] == [75, 25, 50, 50]
    assert "given_rules_obeyed" not in found


@pytest.mark.parametrize(
    ("rule", "obeyed"),
    [
        ("Someone_A bakes >Causes> Someone_A calls the police", 100),
        ("She calls the police", 100),
        ("Ann calls the police", 100),
        ("Ann falls asleep", 0),
        ("A >Causes> Someone_A falls asleep", 0),
    ],
)
def test_a_users_rule_counts_only_if_the_sentence_says_it(rule, obeyed):
    found = coins_jax.judge(completion({}, {"effect": [rule], "given": ["effect"]}))
    assert found["given_rules_obeyed"] == obeyed


def test_two_systems_are_compared_on_the_stories_that_they_share(command, tmp_path):
    other = "Bo woke up late. He ran to the bus stop. [[He had to walk to work.]]"
    (tmp_path / "a").write_text(f"{other}\n{marked(GOOD)}\nIt rained. [[We hid.]]\n")
    (tmp_path / "b").write_text(f"{marked(list(FAULTS)[1])}\n{other}\n")
    found = json.loads(command("coins", "compare", "--input", tmp_path / "a", tmp_path / "b"))
    assert (found["stories"], found["only_in_first"], found["only_in_second"]) == (2, 1, 0)
    assert (found["restates"]["second"], found["restates"]["difference"]) == (50, -50)
    assert found["restates"]["interval"][0] < -50 < found["restates"]["interval"][1]
    (only,) = found["most_different"]
    assert (faults(only["first"]), faults(only["second"])) == ([], [(3, "restates")])


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(process, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.usefixtures("cache")
def test_a_run_is_judged_beside_its_references(command, tiny_run, monkeypatch):
    workdir = tiny_run("coins").workdir
    monkeypatch.setenv("COINS_JAX_JUDGE", "2")
    found = json.loads(command("coins", "evaluate", f"--model={workdir}"))
    assert (found["judged"], found["copy"]["restates"], found["copy"]["coherent"]) == (2, 100, 0)
    assert found["gold"]["bertscore"] == pytest.approx(100, abs=1e-3)
    assert found["gold"]["score"] > found["test"]["score"]
    assert found["test"].items() >= read(workdir / "results.json")["test"].items()
    page = command("coins", "report", f"--model={workdir}")
    assert "The judge read 2 of" in page and "<td>Coherent" in page


def test_references_are_judged_once_for_the_same_stories_and_models(cache, models, monkeypatch):
    calls = []

    def by_length(stories, *_):
        calls.append(stories)
        return [SimpleNamespace(counts=[len(each.marked), 1]) for each in stories]

    monkeypatch.setattr(judging, "judge_each", by_length)

    def judge(ending):
        calls.clear()
        story = Story(id="1", sentences=("It rained.", ending), missing=(1,))
        return sections._judged_references([story], models), len(calls)

    first, count = judge("We hid.")
    assert count == 2 and judge("We hid.") == (first, 0)
    (stored,) = (cache / "judge").iterdir()
    assert "rained" not in stored.read_text()
    stored.write_text(stored.read_text().replace("1", "2"))
    assert judge("We hid.") == (first, 2)
    assert judge("The roof began to leak.")[0] != first
    assert all(re.fullmatch("[0-9a-f]{40}", each) for each in models.revisions())
    monkeypatch.setattr(models, "revisions", lambda: ["newer"])
    assert judge("We hid.") == (first, 2)
    shutil.rmtree(cache)
    cache.write_text("No folder can be made here.")
    assert judge("We hid.") == (first, 2)


def test_verdicts_are_written_but_not_over_the_input(command, tmp_path):
    (source := tmp_path / "in.txt").write_text(marked(GOOD))
    (tmp_path / "gold.txt").write_text(f"{START} {GOOD} {END}")
    flags = "coins", "judge", f"--input={source}", f"--references={tmp_path}/gold.txt"
    found = json.loads(command(*flags, f"--verdicts={tmp_path}/out.jsonl"))
    assert found["bertscore"] == pytest.approx(100, abs=1e-3)
    assert [each["coherent"] for each in read(tmp_path / "out.jsonl")] == [True]
    assert "is read by this command" in command(*flags, f"--verdicts={source}", status=1)


def test_a_story_beyond_the_window_is_refused():
    with pytest.raises(UserError, match=r"item:2: .* reads at most 1,023"):
        coins_jax.judge([marked(GOOD), marked("It rained. " * 400)])
