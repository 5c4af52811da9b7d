"""Table 4 of the COINS paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "coins"
    config.defaults = [("recipe", "paper")]
    config.title = "COINS, Table 4: story completion"
    config.columns = [
        ("ppl", "PPL"),
        ("ppl_oracle", "PPL, silver rules"),
        ("bleu1", "BLEU-1"),
        ("bleu2", "BLEU-2"),
        ("rouge_l", "ROUGE-L"),
        ("coherent", "Coherent"),
    ]
    config.against = "GPT-2"
    config.paper_sizes = [("train", 88_344), ("test", 4_909)]
    general, specific = ({"method": "coins", "rules": form} for form in ("general", "specific"))
    config.rows = [
        dict(name="GPT-2", settings={"method": "gpt2"}, published=(11.56, None, 16.66, 6.8, 17.2)),
        dict(name="KE", settings={"method": "ke"}, published=(12.61, None, 17.55, 7.6, 17.9)),
        dict(
            name="GLUCOSE-GPT-2",
            settings={"method": "glucose_gpt2"},
            published=(12.7, None, 17.9, 7.8, 17.5),
        ),
        dict(name="GRF", settings={"method": "grf"}, published=(12.18, None, 20.8, 8.2, 17.6)),
        dict(name="COINS (SR)", settings=specific, published=(None, 6.7, 22.53, 10.1, 18.9)),
        dict(name="COINS (GR)", settings=general, published=(None, 6.9, 22.82, 10.52, 19.4)),
        dict(
            name="Oracle (SR)",
            settings=specific,
            published=(None, None, 30.75, 22.76, 32.5),
            section="oracle",
        ),
        dict(
            name="Oracle (GR)",
            settings=general,
            published=(None, None, 26.37, 17.01, 27.38),
            section="oracle",
        ),
        dict(name="Human", published=(None, None, 24.53, 12.1, 20.2)),
        dict(name="The gold", section="gold"),
        dict(name="Copying the neighbours", section="copy"),
    ]
    config.notes = [
        "The oracle reads rules that were written from the answer; it may still score lower.",
        "The paper's perplexity for COINS is taken to be that under silver rules.",
        "Its tokenisation is unknown, so BLEU and ROUGE compare only roughly.",
        "KE has no classifier of fake stories and masks no names. GRF has GPT-2's layout and beam.",
        "Coherent is the judge's figure in per cent, which needs the extra judge.",
    ]
    return config
