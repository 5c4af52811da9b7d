"""Table 4 of the EREC paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system, config.preset = "erec", "bert"
    config.title = "EREC, Table 4: optimisers on COPA"
    config.columns = [("accuracy", "Accuracy")]
    config.against = ""
    config.paper_sizes = [("test", 300)]
    config.inputs = dict.fromkeys(("cnt", "ceg", "pgr", "pgr_vocabulary"), "")

    def erec(pair: str, optimizer: str) -> dict[str, str]:
        graph, algorithm = pair.lower().split(", ")
        files = {"data.graph": f"${graph}"}
        if graph == "pgr":
            files["data.graph_vocabulary"] = "$pgr_vocabulary"
        settings = {"embedding.algorithm": algorithm, "copa.optimizer": optimizer.lower()}
        # The tiny preset has only the graph of its own pairs.
        return {"method": "erec"} | settings | ({} if preset == "tiny" else files)

    published = {
        "CNT, LINE": (81.0, 81.0, 82.6),
        "CEG, DeepWalk": (79.3, 80.0, 80.3),
        "PGR, LINE": (78.0, 81.0, 81.6),
    }
    config.rows = [
        dict(
            name=f"{pair}, {optimizer}",
            settings=erec(pair, optimizer),
            published=(figure,),
            against=f"{pair}, BertAdam",
        )
        for pair, figures in published.items()
        for optimizer, figure in zip(("BertAdam", "Adam", "AdamW"), figures, strict=True)
    ]
    config.notes = [
        "The paper chose EREC's checkpoints on the test set; here they are chosen on dev.",
        "The optimiser is that of fine-tuning alone.",
    ]
    return config
