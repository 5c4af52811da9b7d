"""The model that ships with the package."""

import json

from runs import listing, read

from coins_jax.core.config_files import read_config
from coins_jax.core.configs import flatten
from coins_jax.core.workflow.hub import STARTER, locate
from coins_jax.core.workflow.stages import read_run_config
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories
from coins_jax.pipeline import assembly


def test_it_is_small_and_has_seen_only_the_corpus():
    assert sum(path.stat().st_size for path in listing(STARTER)) < 10**7
    corpus = {story.fingerprint for story in read_stories(str(SAMPLE / "stories.jsonl"))}
    assert set() < set(read(STARTER / "history.json")["trained"]) <= corpus
    assert "model-written data and nothing else" in (STARTER / "README.md").read_text()


def test_it_has_the_settings_of_its_preset():
    stored, preset = (
        dict(flatten(read_run_config(STARTER)["settings"])),
        read_config("coins:starter"),
    )
    keys = [key for key in preset if not key.startswith("data.") and preset[key] != "auto"]
    keys += ["data.gaps", "data.sample_size"]
    assert {key: stored[key] for key in keys} == {key: preset[key] for key in keys}


def test_it_obeys_a_rule_and_keeps_the_story(command):
    story = "Ann baked a cake. It smelled good. [MASK:1] She had to bake another."
    found = json.loads(
        command("coins", "complete", "--model=starter", story, "--effect", 3, "Ann drops the cake")
    )
    assert "drop" in found["generated"][0] and len(found["story"]) == 4


def test_a_run_from_it_takes_its_adapters_and_annotator(tmp_path):
    values = read_config("coins", {"init_from": "starter", "data.train": str(SAMPLE / "train.csv")})
    pipeline = assembly.build(values, type(STARTER)(tmp_path))
    assert pipeline.config["settings"]["adapters"] == {"rank": 3, "boost": 20}
    assert pipeline.config["base"]["model"] == "HuggingFaceTB/SmolLM2-360M"
    assert pipeline.stages[0].name == "annotator" and not pipeline.stages[0].dry_trainer


def test_a_folder_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate("starter") == STARTER
    (tmp_path / "starter").mkdir()
    assert locate("starter") != STARTER


def test_only_adapters_on_the_hub_export_that_way(command, tiny_run, tmp_path):
    flags = f"--model={tiny_run('coins').workdir}", "--format=adapter", f"--output={tmp_path}/out"
    assert "use --format=orbax" in command("coins", "export", *flags, status=1)
