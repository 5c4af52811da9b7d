import logging

from etils.epath import Path
from references import vocabulary

from coins_jax.data.records import Story
from coins_jax.inputs.sequences import Sequencer
from coins_jax.layouts import Limits
from coins_jax.methods.silver_rules import SilverRules


def test_sets_with_a_circular_rule_are_counted_and_kept(tmp_path, caplog):
    sets = (
        ["Bo runs >Causes/Enables> bo runs.", "Bo runs >Causes> Bo feel(s) hot"],
        ["Bo runs >Causes/Enables> Bo runs home"],
        ["Bo runs"],
        [],
    )
    stories = [Story(str(at), (f"Bo ran {at} miles.", "He slept."), (1,)) for at in range(4)]
    known = {story.key: {(0, 0): texts} for story, texts in zip(stories, sets, strict=True)}
    (tmp_path / "silver").mkdir()
    sequencer = Sequencer(vocabulary(), Limits(32, 128, 1, 1, 0))
    silver = SilverRules(Path(tmp_path), "specific", sequencer)
    with caplog.at_level(logging.INFO, "coins_jax"):
        summary = silver._store(stories, known)
    assert [summary[f"rule_sets{each}"] for each in ("", "_used", "_circular")] == [4, 3, 1]
    assert "1 of the 3 rule sets in use" in caplog.text
    assert silver.stored() == known
