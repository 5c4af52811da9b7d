"""Table 9 of the COINS paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "coins"
    config.defaults = [("recipe", "paper")]
    config.title = "COINS, Table 9: story endings"
    config.columns = [
        ("bleu1", "BLEU-1"),
        ("bleu2", "BLEU-2"),
        ("distinct2", "Distinct-2"),
        ("distinct3", "Distinct-3"),
        ("coherent", "Coherent"),
    ]
    config.against = "GPT-2"
    config.paper_sizes = [("train", 90_000), ("test", 4_081)]

    def seg(method: str) -> dict[str, str]:
        return {"method": method, "task": "seg"}

    config.rows = [
        dict(name="Seq2Seq", settings=seg("seq2seq"), published=(19.1, 5.5, 0.181, 0.36)),
        dict(name="IE+GA", settings=seg("ie_ga"), published=(20.8, 6.4, 0.14, 0.28)),
        dict(name="GPT-2", settings=seg("gpt2"), published=(25.5, 10.2, 0.304, 0.505)),
        dict(name="GPT2-OMCS", settings=seg("gpt2_omcs"), published=(25.5, 10.4, 0.352, 0.589)),
        dict(
            name="GLUCOSE-GPT-2", settings=seg("glucose_gpt2"), published=(25.6, 10.2, 0.361, 0.609)
        ),
        dict(name="GRF", settings=seg("grf"), published=(26.1, 11.0, 0.378, 0.622)),
        dict(name="COINS (GR)", settings=seg("coins"), published=(27.4, 12.3, 0.428, 0.724)),
        dict(
            name="Oracle",
            settings=seg("coins"),
            published=(41.8, 28.4, 0.479, 0.786),
            section="oracle",
        ),
        dict(name="The gold", section="gold"),
        dict(name="Copying the neighbours", section="copy"),
    ]
    config.notes = [
        "The paper quotes the first four rows and GRF from the GRF paper.",
        "The oracle reads rules that were written from the answer; it may still score lower.",
        "Distinct-N falls as a test set grows, so it compares only at equal size.",
        "Coherent is the judge's figure in per cent, which needs the extra judge.",
    ]
    return config
