"""What an event graph adds to the default recipe. docs/results.md has its commands."""

from ml_collections import ConfigDict


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.system = "erec"
    config.title = "EREC: trained event vectors against random ones and none"
    config.columns = [("accuracy", "Accuracy")]
    config.against = "Trained vectors"
    config.inputs = {"graph": "", "algorithm": "svd"}

    def vectors(algorithm: str) -> dict[str, str]:
        return {"method": "erec", "data.graph": "$graph", "embedding.algorithm": algorithm}

    config.rows = [
        dict(name="Trained vectors", settings=vectors("$algorithm")),
        dict(name="Random vectors", settings=vectors("random")),
        dict(name="No events", settings={"method": "no_events"}),
    ]
    config.notes = ["Random vectors still tell one event from another, and so which ones recur."]
    return config
