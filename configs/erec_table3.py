"""Table 3 of the EREC paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system, config.preset = "erec", "bert"
    config.title = "EREC, Table 3: graphs and embeddings on COPA"
    config.columns = [("accuracy", "Accuracy")]
    config.against = "CNT, DeepWalk"
    config.paper_sizes = [("test", 300)]
    config.inputs = dict.fromkeys(("cnt", "ceg", "pgr", "pgr_vocabulary"), "")

    def erec(graph: str, algorithm: str) -> dict[str, str]:
        files = {"data.graph": f"${graph}"}
        if graph == "pgr":
            files["data.graph_vocabulary"] = "$pgr_vocabulary"
        # The tiny preset has only the graph of its own pairs.
        return {"method": "erec", "embedding.algorithm": algorithm} | (
            {} if preset == "tiny" else files
        )

    config.rows = [
        dict(name="CNT, LINE", settings=erec("cnt", "line"), published=(81.0,)),
        dict(name="CNT, DeepWalk", settings=erec("cnt", "deepwalk"), published=(80.6,)),
        dict(name="CEG, LINE", settings=erec("ceg", "line"), published=(77.6,)),
        dict(name="CEG, DeepWalk", settings=erec("ceg", "deepwalk"), published=(79.3,)),
        dict(name="PGR, LINE", settings=erec("pgr", "line"), published=(78.0,)),
        dict(name="PGR, DeepWalk", settings=erec("pgr", "deepwalk"), published=(77.6,)),
    ]
    config.notes = [
        "The paper chose EREC's checkpoints on the test set; here they are chosen on dev.",
    ]
    return config
