"""A trained choice model as Python sees it."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

from coins_jax.core.io import tables
from coins_jax.core.process import as_guest
from erec_jax.data.questions import from_item
from erec_jax.pipeline import evaluation, explanations
from erec_jax.pipeline.prediction import Prediction, Predictor

# What a line of a JSON file of questions may hold.
Item = Mapping[str, Any]


class Model:
    """What `erec_jax.load` returns. docs/api.md has examples."""

    def __init__(self, predictor: Predictor):
        self.predictor = predictor

    @overload
    def predict(self, question: Item, *, explain: bool = False) -> Prediction: ...
    @overload
    def predict(self, question: Iterable[Item], *, explain: bool = False) -> list[Prediction]: ...
    @as_guest()
    def predict(
        self, question: Item | Iterable[Item], *, explain: bool = False
    ) -> Prediction | list[Prediction]:
        """Answers one question, or each of many. With `explain`, words and events get `effects`."""
        predictor = self.predictor
        given = [from_item(*each, predictor.setup.task) for each in tables.from_program(question)]
        found = [each for part in evaluation.in_windows(predictor, given, explain) for each in part]
        return found[0] if tables.is_one(question) else found

    def neighbours(self, verb: str, count: int = 10) -> list[dict[str, Any]]:
        """The events nearest to that of `verb`, each with its `cosine`."""
        return explanations.neighbours(explanations.require_events(self.predictor), verb, count)
