"""Table 5 of the COINS paper, and a control. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "coins"
    config.defaults = [("recipe", "paper")]
    config.title = "COINS, Table 5: what the sentence model is shown"
    config.columns = [
        ("ppl", "PPL"),
        ("bleu1", "BLEU-1"),
        ("bleu2", "BLEU-2"),
        ("rouge_l", "ROUGE-L"),
        ("coherent", "Coherent"),
    ]
    config.against = "COINS (GR)"
    config.paper_sizes = [("train", 88_344), ("test", 4_909)]
    shared = {"method": "coins", "analyses.ablations": True, "analyses.other_rules": True}
    general, specific = (shared | {"rules": form} for form in ("general", "specific"))
    config.rows = [
        dict(name="COINS (GR)", settings=general, published=(None, 22.82, 10.52, 19.4)),
        dict(
            name="IR only (GR)",
            settings=general,
            published=(13.05, 10.65, 4.01, 6.31),
            section="rules_only",
        ),
        dict(
            name="IR only (SR)",
            settings=specific,
            published=(8.01, 15.65, 6.08, 15.31),
            section="rules_only",
        ),
        dict(
            name="No IR + w/oSE",
            settings=general,
            published=(11.5, 15.12, 5.95, 12.47),
            section="no_rules_no_ending",
        ),
        dict(
            name="IR (GR) + w/oSE",
            settings=general,
            published=(7.49, 21.5, 9.78, 18.07),
            section="no_ending",
        ),
        dict(name="Another story's rules (GR)", settings=general, section="other_rules"),
        dict(name="The gold", section="gold"),
        dict(name="Copying the neighbours", section="copy"),
    ]
    config.notes = [
        "IR is inference rules, and w/oSE without the story's ending. No model is retrained.",
        "PPL is under the rule model's rules; the paper's is probably under silver rules.",
        "Another story's rules are a control that the paper lacks.",
        "Coherent is the judge's figure in per cent, which needs the extra judge.",
    ]
    return config
