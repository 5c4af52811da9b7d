"""A trained COINS model as an Orbax folder, as transformers' GPT-2s, or as a StableHLO program."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax import annotation, gpt2, pretrained
from coins_jax.annotation import ANNOTATOR
from coins_jax.completion import SLOTS, slot_width
from coins_jax.core import export, files
from coins_jax.core.errors import UserError
from coins_jax.core.stages import TOKENIZER
from coins_jax.methods import Method
from coins_jax.methods.base import RESOURCES
from coins_jax.methods.coins import Coins
from coins_jax.recursion import Drafts, recurse
from coins_jax.vocabulary import END


def _models(method: Method) -> dict[str, tuple[str, ...]]:
    """The names of the models that each stage trained."""
    annotator = {ANNOTATOR: (ANNOTATOR,)} if annotation.has_annotator(method.run) else {}
    return annotator | {method.stage: method.model_names}


def orbax(method: Method, folder: Path) -> None:
    run = method.run

    def params(stage: str, names: tuple[str, ...]) -> PyTree:
        return {
            n: method.params(n) if stage == method.stage else run.params(stage, n) for n in names
        }

    use = "Give this folder to `coins-jax complete --model`, or to `train` as `init_from`."
    export.describe(run.workdir, folder, "orbax", use)
    trained = {stage: functools.partial(params, stage, n) for stage, n in _models(method).items()}
    export.copy(run.workdir, folder, *[RESOURCES] * (run.workdir / RESOURCES).exists())
    export.write_orbax(run.workdir, folder, trained)


def huggingface(method: Method, folder: Path) -> None:
    run, end = method.run, method.run.vocabulary.marks.end
    if not method.is_gpt2:
        raise UserError(
            f"transformers has no class for method={run.settings.method}; use --format=orbax"
        )
    config = pretrained.published_config(run.config) | {"bos_token_id": end, "eos_token_id": end}
    tokenizer = {f"{role}_token": END for role in ("bos", "eos", "unk")} | {
        "model_max_length": run.config.window
    }
    for stage, names in _models(method).items():
        for name in names:
            tensors = pretrained.to_tensors(jax.device_get(run.params(stage, name)), run.config)
            export.write_huggingface(run.workdir, folder / name, config, tensors, tokenizer)
    use = (
        "Each folder loads with transformers' `AutoModelForCausalLM` and `AutoTokenizer`. "
        "The prompts that they expect are in coins-jax's `docs/export.md`."
    )
    export.describe(run.workdir, folder, "huggingface", use)


def stablehlo(method: Method, folder: Path) -> None:
    run, limits, marks = method.run, method.run.settings.limits, method.run.vocabulary.marks
    if not isinstance(method, Coins):
        raise UserError(
            f"method={run.settings.method} has no recursion to export; use another --format"
        )
    # Whatever fits these shapes fits the model's window, so the program needs no check of its own.
    width = slot_width(limits.sentence)
    room = run.config.window - 3 - max(width + 1 + limits.rules, 2 * limits.rules + 3)
    slots, stories = min(SLOTS, room // width), run.settings.decode_batch_size or 16

    stepper = method.make_stepper()

    def recursion(params: PyTree, *drafts: jax.Array) -> dict[str, jax.Array]:
        models = (gpt2.for_decoding(run.config, params[name]) for name in method.model_names)
        steps = recurse(*models, Drafts(*drafts), stepper, context_length=slots * width + 2)
        return {"sentences": steps.sentences, "rules": steps.rules}

    inputs = {
        "slots": jax.ShapeDtypeStruct((stories, slots, width), jnp.int32),
        "missing": jax.ShapeDtypeStruct((stories, slots), bool),
        "forced": jax.ShapeDtypeStruct((stories, slots - 1, 2, limits.rules), jnp.int32),
        "is_forced": jax.ShapeDtypeStruct((stories, slots - 1, 2), bool),
    }
    params = {name: run.params(method.stage, name) for name in method.model_names}
    export.write_stablehlo(folder / "recursion.stablehlo", recursion, params, inputs.values())
    export.copy(run.workdir, folder, TOKENIZER)
    export.describe(
        run.workdir,
        folder,
        "stablehlo",
        "`jax.export.deserialize` reads `recursion.stablehlo`; see coins-jax's `docs/export.md`.",
        dtype=run.config.dtype,
        inputs={name: array.shape for name, array in inputs.items()},
        markers=dataclasses.asdict(marks),
    )


def write(method: Method, kind: str, output: Path) -> None:
    with files.new_folder(output) as folder:
        {"orbax": orbax, "huggingface": huggingface, "stablehlo": stablehlo}[kind](method, folder)
