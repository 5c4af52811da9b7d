"""What COINS's rules add, for either task. docs/results.md has its commands."""

from typing import Any

from ml_collections import ConfigDict

# The paper's prompts and search. The rates are the preset's.
PUBLISHED = {
    "recipe": "paper",
    "warm_start": False,
    "limits.rules": 128,
    "limits.rule_beam": 0,
    "limits.repeat_penalty": 0,
}
# One annotator for every size of data, whatever the preset.
ANNOTATOR = {"annotator.learning_rate": 2e-4, "annotator.warmup": 0.05, "annotator.dev_every": 100}


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "coins"
    config.title = "COINS against GPT-2 without rules"
    config.columns = [
        ("ppl", "PPL"),
        ("ppl_oracle", "PPL, silver rules"),
        ("bleu1", "BLEU-1"),
        ("bleu2", "BLEU-2"),
        ("words", "Words"),
        ("repeats", "Repeats"),
        ("coherent", "Coherent"),
    ]
    config.against = "GPT-2"

    def baseline(method: str) -> dict[str, Any]:
        return PUBLISHED | {"method": method, "rules": "specific"}

    def coins(form: str) -> dict[str, Any]:
        own = {"method": "coins", "rules": form, "analyses.other_rules": True}
        batches = {"story_batches": True, "annotator.epochs": 1, "annotator.batch_size": 8}
        return PUBLISHED | ANNOTATOR | batches | own

    default: dict[str, Any] = {"method": "coins", "recipe": "foretell"}
    default |= ANNOTATOR | {"annotator.epochs": 2, "annotator.batch_size": 4}
    smollm2 = {"model": "HuggingFaceTB/SmolLM2-360M", "adapters.rank": 16, "annotator.epochs": 1}
    # A search's time grows with its limit, and hardly a set of specific rules is longer than this.
    specific = coins("specific") | {"limits.rules": 64}
    config.rows = [
        dict(name="GPT-2", settings=baseline("gpt2")),
        dict(name="GPT-2, stepwise", settings=baseline("gpt2_stepwise")),
        dict(name="COINS (SR)", settings=specific),
        dict(name="COINS (GR)", settings=coins("general")),
        dict(name="Default recipe", settings=default),
        dict(name="Default recipe, SmolLM2", settings=default | smollm2),
        dict(name="Other rules", settings=specific, section="other_rules", against="COINS (SR)"),
        dict(name="Oracle (SR)", settings=specific, section="oracle", against="COINS (SR)"),
        dict(name="The gold", section="gold"),
        dict(name="Copying the neighbours", section="copy"),
    ]
    config.notes = [
        "Stepwise GPT-2 writes one sentence at a time, as COINS does. For an ending it is GPT-2.",
        "Other rules gives each story the specific rules that were written for another.",
    ]
    return config
