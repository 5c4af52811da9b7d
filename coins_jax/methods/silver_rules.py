"""The stage that leaves the rules for joint training: the annotator's, or ready ones."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import write_lines
from coins_jax.core.parallel import hosts
from coins_jax.core.text.rules import is_circular
from coins_jax.core.workflow.stages import Stage
from coins_jax.data import silver
from coins_jax.data.records import RELATIONS, RuleForm, Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus
from coins_jax.decoding import rules
from coins_jax.inputs.sequences import Sequencer
from coins_jax.methods.annotation import SILVER, count_cut

logger = logging.getLogger(__name__)

FILE = Path(SILVER, "rules.jsonl")
# By story key.
Known = dict[str, RuleSets]


@dataclasses.dataclass(frozen=True)
class SilverRules:
    workdir: Path
    form: RuleForm
    sequencer: Sequencer

    def stage(self, corpus: Corpus, find: Callable[[Path], Known], **options: Any) -> Stage:
        """`find` gives the rules, and may keep its progress in the stage's folder."""
        return Stage(
            SILVER,
            lambda folder: self._store(corpus.stories, find(folder)),
            outputs=(FILE,),
            verify=lambda: self.read(corpus, str(self.workdir / FILE)),
            **options,
        )

    def stored(self) -> Known:
        """None are stored in an export."""
        path = self.workdir / FILE
        return silver.read_silver(str(path), self.form) if path.parent.exists() else {}

    def lacking(self, story: Story, known: Mapping[str, RuleSets]) -> list[rules.Request]:
        sets = known.get(story.key, {})
        return [request for request in rules.needed(self.sequencer, story) if request not in sets]

    def read(self, corpus: Corpus, path: str, *, may_be_empty: bool = True) -> Known:
        """Rules that have all that training needs."""
        ready = silver.read_silver(path, self.form)
        for name, stories in (("train", corpus.train), ("dev", corpus.dev)):
            for story in stories:
                for slot, relation in self.lacking(story, ready):
                    raise UserError(
                        f"{story.where}: {path} has no {RELATIONS[relation]} rules for sentence "
                        f"{slot + 1} of this story; add them, or have an annotator write them"
                    )
            sets = (ready[s.key][r] for s in stories for r in rules.needed(self.sequencer, s))
            if not (may_be_empty or any(sets)):
                raise UserError(
                    f"{path}: every rule set of the {name} stories is empty; fill them in"
                )
        return ready

    def _store(self, stories: Sequence[Story], known: Known) -> dict[str, Any]:
        covered = [story for story in stories if story.key in known]
        records = (silver.to_record(story, self.form, known[story.key]) for story in covered)
        hosts.on_leader(lambda: write_lines(self.workdir / FILE, records))
        sets = [(at[1], texts) for story in covered for at, texts in known[story.key].items()]
        used = [
            texts
            for story in covered
            for at, texts in known[story.key].items()
            if self.sequencer.teaches(story, texts, *at)
        ]
        if unused := len(sets) - len(used):
            logger.info(
                "%d of %d rule sets are empty or foretell no sentence, and are not used",
                unused,
                len(sets),
            )
        # A weak annotator writes mostly these, and joint training would learn them.
        if circular := sum(any(map(is_circular, texts)) for texts in used):
            logger.info(
                "%d of the %d rule sets in use have a rule with the same text on both sides",
                circular,
                len(used),
            )
        return {
            "stories": len(covered),
            "rule_sets": len(sets),
            "rule_sets_used": len(used),
            "rule_sets_circular": circular,
        } | count_cut(self.sequencer, sets)
