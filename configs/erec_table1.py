"""Table 1 of the EREC paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system, config.preset = "erec", "bert"
    config.title = "EREC, Table 1: COPA"
    config.columns = [("accuracy", "Accuracy")]
    config.against = "BERT"
    config.paper_sizes = [("test", 300)]
    config.inputs = {"cnt": ""}
    # The tiny preset has only the graph of its own pairs.
    erec = {"method": "erec"} | ({} if preset == "tiny" else {"data.graph": "$cnt"})
    config.rows = [
        dict(name="BERT", settings={"method": "bert"}, published=(75.4,)),
        dict(name="CausalBERT", settings={"method": "causal_bert"}, published=(78.6,)),
        dict(name="EREC", settings=erec, published=(80.6,)),
    ]
    config.notes = [
        "The paper chose EREC's checkpoints on the test set; here they are chosen on dev.",
        "It quotes BERT and CausalBERT from the official split; here all rows share one split.",
    ]
    return config
