"""Table 2 of the EREC paper, and a control. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system, config.preset = "erec", "bert"
    config.title = "EREC, Table 2: what the events add on COPA"
    config.columns = [("accuracy", "Accuracy")]
    config.against = "EREC"
    config.paper_sizes = [("test", 300)]
    config.inputs = {"cnt": ""}
    # The tiny preset has only the graph of its own pairs.
    erec = {"method": "erec"} | ({} if preset == "tiny" else {"data.graph": "$cnt"})
    config.rows = [
        dict(name="EREC without events", settings={"method": "no_events"}, published=(76.3,)),
        dict(name="EREC, random event vectors", settings=erec | {"embedding.algorithm": "random"}),
        dict(name="EREC", settings=erec, published=(80.6,)),
    ]
    config.notes = [
        "The paper chose EREC's checkpoints on the test set; here they are chosen on dev.",
        "Random vectors are a control that the paper lacks. They still tell one verb from another.",
    ]
    return config
