"""Table 6 of the COINS paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "coins"
    config.defaults = [("recipe", "paper")]
    config.title = "COINS, Table 6: BLEU-1 of rules against GLUCOSE's"
    config.columns = [
        (f"{context}_{relation}", f"{heading} {relation}")
        for context, heading in (
            ("full", "Full"),
            ("one_missing", "1-missing"),
            ("two_missing", "2-missing"),
        )
        for relation in ("effect", "cause")
    ]
    config.against = "GPT-2 (GR)"
    config.paper_sizes = [("train", 88_344)]
    shared = {"method": "coins", "analyses.rule_quality": True}
    general, specific = (shared | {"rules": form} for form in ("general", "specific"))
    config.rows = [
        dict(
            name="GPT-2 (SR)",
            settings=specific,
            published=(58.3, 63.3, 56.5, 58.3, 55.4, 53.9),
            section="annotator",
            against="GPT-2 (SR)",
        ),
        dict(
            name="COINS (SR)",
            settings=specific,
            published=(59.9, 62.9, 58.6, 60.3, 57.5, 56.8),
            section="rule_model",
            against="GPT-2 (SR)",
        ),
        dict(
            name="GPT-2 (GR)",
            settings=general,
            published=(57.7, 59.5, 55.5, 55.3, 53.4, 51.4),
            section="annotator",
        ),
        dict(
            name="COINS (GR)",
            settings=general,
            published=(57.8, 60.1, 56.3, 58.2, 55.1, 55.2),
            section="rule_model",
        ),
    ]
    config.notes = [
        "GPT-2 is the annotator, which no seed but upstream_seed changes; COINS is the rule model.",
        "Test items are third and fourth sentences of GLUCOSE stories that neither trained on.",
        "The annotator's checkpoint was chosen by its loss on those stories.",
        "Which of the paper's two pairs of rows is SR is unconfirmed; here it is the upper.",
    ]
    return config
