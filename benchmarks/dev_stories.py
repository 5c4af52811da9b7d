"""Prints stories to choose settings on: none is in a published split, or known to the model."""

import os
import sys

from coins_jax.core.cli import parsing
from coins_jax.core.io import files
from coins_jax.core.workflow.stages import HISTORY
from coins_jax.data.stories import read_stories, story_to_json

# NSC's dev set holds most of SEG's test set, so neither task's dev set can serve.
PUBLISHED = ("nsc", "seg/val.post", "seg/test.post")
COUNT = 200


def main() -> None:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--model", type=parsing.path, required=True, help="a trained workdir")
    history, data = (
        files.read_json(parser.parse_args().model / HISTORY),
        os.environ["COINS_JAX_DATA"],
    )
    seen = {story.fingerprint for name in PUBLISHED for story in read_stories(f"{data}/{name}")}
    seen |= {*history["trained"], *history["held_out"]}
    stories = {story.fingerprint: story for story in read_stories(f"{data}/rocstories")}
    for fingerprint in sorted(stories.keys() - seen)[-COUNT:]:
        print(files.to_line(story_to_json(stories[fingerprint])), end="")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
