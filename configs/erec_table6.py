"""Table 6 of the EREC paper. docs/reproducing.md has its command."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system, config.preset = "erec", "bert"
    config.title = "EREC, Table 6: Story Cloze"
    config.columns = [("accuracy", "Accuracy")]
    config.against = "BERT"
    config.paper_sizes = [("train", 1_871), ("test", 1_571)]
    config.inputs = {"cnt": ""}
    # The tiny preset has only the graph of its own pairs.
    erec = {"method": "erec"} | ({} if preset == "tiny" else {"data.graph": "$cnt"})
    config.rows = [
        dict(name="BERT", settings={"method": "bert", "task": "sct"}, published=(88.2,)),
        dict(name="TransBERT", settings={"method": "trans_bert", "task": "sct"}, published=(90.3,)),
        dict(name="EREC", settings=erec | {"task": "sct"}, published=(90.4,)),
    ]
    config.notes = [
        "The paper chose EREC's checkpoints on the test set; here they are chosen on dev.",
        "Its figures are for the 2018 test set, whose answers are not public.",
        "Its TransBERT is BERT-large; here all rows have the same model.",
    ]
    return config
