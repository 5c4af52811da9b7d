"""The default recipe, beside the same steps with CTranslate2 in place of every model call."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
import peers
import searches
from contest import TRIAL, Contest, Runner
from inputs import Inputs
from tqdm import tqdm

from coins_jax import layouts
from coins_jax.core.nn.parameters import Params
from coins_jax.core.training.batching import map_in_batches, windows
from coins_jax.data.records import Story
from coins_jax.decoding import merit
from coins_jax.decoding.completion import run_recursion
from coins_jax.decoding.sampling import BRANCHES
from coins_jax.layouts import PAD, unpad
from coins_jax.methods.coins import Coins
from coins_jax.recursion import Stepper

# Our candidates turn greedy once they have parted. A cool draw is the peer's nearest to that.
TEMPERATURE = 0.5
BATCH = 32


def _names(tokens: np.ndarray) -> tuple[str, ...]:
    return tuple(map(str, unpad(tokens)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Peer(Stepper):
    rule_model: Any
    sentence_model: Any
    # A story's sentence prompts share a cached start, or else are batched with other stories'.
    shares_start: bool

    def rules(self, _: object, prompts: jax.Array) -> jax.Array:
        return self._write(self.rule_model, self._in_batches, self.limits.rules, prompts)

    def sentence(self, _: object, prompts: jax.Array, slots: jax.Array) -> jax.Array:
        calls = self._by_story if self.shares_start else self._in_batches
        return self._write(self.sentence_model, calls, self.limits.sentence, prompts)

    def _in_batches(self, prompts: dict[int, tuple]) -> Iterator[tuple[list[int], list, dict]]:
        """Candidates with the same prompt read it once."""
        rows, by_count = collections.defaultdict(list), collections.defaultdict(list)
        for row, prompt in prompts.items():
            rows[prompt].append(row)
        for prompt in sorted(rows, key=len):
            by_count[len(rows[prompt])].append(prompt)
        for count, alike in by_count.items():
            for batch in windows(alike, max(1, BATCH // count)):
                yield (
                    [row for each in batch for row in rows[each]],
                    batch,
                    {"num_hypotheses": count},
                )

    def _by_story(self, prompts: dict[int, tuple]) -> Iterator[tuple[list[int], list, dict]]:
        for rows in map(list, windows(prompts, self.chooser.choice.candidates)):
            columns = zip(*(prompts[row][:-1] for row in rows), strict=False)
            start = [each[0] for each in itertools.takewhile(lambda c: len({*c}) == 1, columns)]
            options = {"static_prompt": start, "cache_static_prompt": False}
            yield rows, [prompts[row][len(start) :] for row in rows], options

    def _write(self, model: Any, calls: Callable, limit: int, prompts: jax.Array) -> jax.Array:
        search = functools.partial(
            model.generate_batch,
            sampling_topk=BRANCHES,
            sampling_temperature=TEMPERATURE,
            min_length=1,
            max_length=limit,
            end_token=[self.marks.end],
            suppress_sequences=[
                [str(token)]
                for token in {*self.marks.added, *self.layout.banned} - {self.marks.end}
            ],
            include_prompt_in_result=False,
            asynchronous=True,
        )

        def on_host(prompts: jax.Array) -> np.ndarray:
            wanted = {
                at: found for at, row in enumerate(np.asarray(prompts)) if (found := _names(row))
            }
            pending = [(rows, search(batch, **more)) for rows, batch, more in calls(wanted)]
            written = np.full((len(prompts), limit), PAD, np.int32)
            for rows, results in pending:
                found = [ids for each in results for ids in each.result().sequences_ids]
                written[rows] = layouts.stack(list(map(np.array, found)), (len(rows), limit))
            return written

        shape = jax.ShapeDtypeStruct((len(prompts), limit), np.int32)
        return jax.pure_callback(on_host, shape, prompts)

    def log_probabilities(self, _: object, tokens: jax.Array, wanted: jax.Array, lanes: Any) -> Any:
        """CTranslate2 scores whole sequences, with no cache of their start."""

        def on_host(tokens: jax.Array) -> np.ndarray:
            rows, found = collections.defaultdict(list), np.zeros(tokens.shape, np.float32)
            for at, row in enumerate(np.asarray(tokens)):
                if names := _names(row):
                    rows[names].append(at)
            results = self.sentence_model.score_batch(list(rows), max_batch_size=4)
            for (names, at), result in zip(rows.items(), results, strict=True):
                found[at, len(names) - len(result.log_probs) : len(names)] = result.log_probs
            return found

        return wanted * jax.pure_callback(on_host, jax.ShapeDtypeStruct(tokens.shape, "f"), tokens)


def contest(inputs: Inputs, method: Coins, params: Callable[[str], Params], count: int) -> Contest:
    config, own = method.backbones.config, method.make_stepper()
    rows = min(count, method.batch_size(inputs.stories[:count]))

    def stories(number: int) -> list[Story]:
        return inputs.stories[number * count :][: min(count, 4) if number == TRIAL else count]

    def run(stepper: Stepper, number: int) -> list[np.ndarray]:
        def batch(some: list[Story], _: int) -> list[np.ndarray]:
            found = run_recursion(
                *method.models, method.sequencer, some, rows=rows, stepper=stepper
            )
            return list(found.sentences)

        return map_in_batches(
            batch, stories(number), size=method.size, batch_size=rows, bar=tqdm(disable=True)
        )

    def peer(stepper: Peer, number: int) -> list[np.ndarray]:
        with mock.patch.object(merit, "log_probabilities", stepper.log_probabilities):
            return run(stepper, number)

    def settings() -> Mapping[str, Runner]:
        kind, found = searches.weights(config), {}
        rule, sentence = (
            searches.generators(peers.merged_model(config, params(name)), inputs.scratch, kind)
            for name in method.model_names
        )
        for workers, shares in itertools.product(rule, (True, False)):
            stepper = Peer(
                **vars(own),
                rule_model=rule[workers],
                sentence_model=sentence[workers],
                shares_start=shares,
            )
            name = f"CTranslate2, {kind}, {workers}, {'a cached start' if shares else 'batches'}"
            found[name] = functools.partial(peer, stepper)
        return found

    def compare(*sides: list[np.ndarray]) -> str:
        mine, theirs = (np.mean([(story != PAD).sum() for story in side]) for side in sides)
        return f"{mine:.1f} tokens kept a story against {theirs:.1f}"

    return Contest("stories/s", count, functools.partial(run, own), settings, compare)
