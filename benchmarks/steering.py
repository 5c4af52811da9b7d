"""How often an edited rule changes the sentence that follows it. The edits are model-written."""

import json
import sys

import coins_jax
from coins_jax.core.cli import parsing
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories

OUTCOMES = (
    "goes to the hospital", "calls the police", "buys a new one", "falls asleep", "feel(s) angry",
    "wins a prize", "asks a friend for help", "drives home", "starts to cry", "eats dinner",
)  # fmt: skip
EDITS = 20


def main() -> None:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--model", default="runs/coins", help="trained COINS")
    model = coins_jax.load(parser.parse_args().model, dtype="float32")
    stories = read_stories(str(SAMPLE / "train.csv"))[:EDITS]
    prompts = [{"story": [*story.sentences[:2], "", story.sentences[-1]]} for story in stories]
    before = [each["steps"][0] for each in model.complete(prompts)]
    # The first Effect rule gets another right side. The others stay, as far as there is room.
    edits = []
    for at, step in enumerate(before):
        first, *others = step["effect"]
        rule = (
            f"{first.partition(' >')[0]} >Causes/Enables> Someone_A {OUTCOMES[at % len(OUTCOMES)]}"
        )
        fitted = model.method.sequencer.rule_set([rule, *others])
        edits.append(step | {"effect": model.method.vocabulary.decode_rules(fitted)})
    steered = model.complete([p | {"rules": [e]} for p, e in zip(prompts, edits, strict=True)])
    after = [each["steps"][0] for each in steered]
    for old, edit, new in zip(before, edits, after, strict=True):
        print(edit["effect"][0], old["sentence"], new["sentence"], sep="\n  ", file=sys.stderr)
    verbatim = sum(e["effect"] == new["effect"] for e, new in zip(edits, after, strict=True))
    changed = sum(a["sentence"] != b["sentence"] for a, b in zip(before, after, strict=True))
    print(json.dumps({"edits": len(edits), "verbatim": verbatim, "changed": changed}))


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
