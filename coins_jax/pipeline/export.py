"""A trained COINS model as an Orbax folder, for transformers or PEFT, or as a StableHLO program."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.nn.parameters import Params
from coins_jax.core.nn.pretrained import is_on_hub
from coins_jax.core.workflow import export, outputs
from coins_jax.core.workflow.stages import BASE, TOKENIZER, read_run_config
from coins_jax.decoding.completion import SLOTS, slot_width
from coins_jax.methods import Method
from coins_jax.methods.annotation import ANNOTATOR
from coins_jax.methods.base import RESOURCES
from coins_jax.methods.coins import Coins
from coins_jax.models import pretrained
from coins_jax.models.peft import to_peft
from coins_jax.recursion import Drafts, recurse

PROMPTS = "The prompts that they expect are in coins-jax's `docs/export.md`."


def _models(method: Method) -> dict[str, dict[str, Params]]:
    """The shapes of the models that each stage trained, by name."""
    final = {method.stage: dict.fromkeys(method.model_names, method.shapes())}
    if not method.annotator.is_trained:
        return final
    return {ANNOTATOR: {ANNOTATOR: method.backbones.config.shapes}} | final


def _loadable(method: Method, folder: Path, kind: str, dtype: str, base: Params) -> None:
    store, workdir, models = method.store, method.store.workdir, _models(method)

    def trained(stage: str) -> Params:
        found = {name: store.trained(stage, name, shapes) for name, shapes in models[stage].items()}
        return jax.tree.map(lambda array: np.asarray(array, dtype), found)

    use = "Give this folder to `coins-jax complete --model`, or to `train` as `init_from`."
    export.describe(workdir, folder, kind, use)
    export.copy(workdir, folder, *[RESOURCES] * (workdir / RESOURCES).exists())
    by_stage = {stage: functools.partial(trained, stage) for stage in models}
    export.write_orbax(workdir, folder, by_stage, base, compress=dtype == "float16")


def orbax(method: Method, folder: Path) -> None:
    _loadable(method, folder, "orbax", "float32", method.store.base(method.shapes()))


def adapter(method: Method, folder: Path) -> None:
    """Small enough to pass around: in 16 bits, and with the base only named."""
    if not is_on_hub(read_run_config(workdir := method.store.workdir).get(BASE) or {}):
        raise UserError(f"{workdir} has no adapters on a model of the hub; use --format=orbax")
    _loadable(method, folder, "adapter", "float16", {})


def _for_transformers(method: Method, folder: Path) -> Iterator[tuple[Path, Params]]:
    """Each model's parameters, and a folder for them that has the tokenizer."""
    if not method.is_backbone:
        raise UserError(
            f"transformers has no class for method={method.settings.method}; use --format=orbax"
        )
    tokenizer = {f"{role}_token": method.vocabulary.end for role in ("bos", "eos", "unk")} | {
        "model_max_length": method.backbones.config.window,
        # transformers 4 would add token types, which GPT-2 takes for further tokens.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for stage, models in _models(method).items():
        for name, shapes in models.items():
            export.write_tokenizer(method.store.workdir, folder / name, tokenizer)
            yield folder / name, method.store.params(stage, name, shapes)


def huggingface(method: Method, folder: Path) -> None:
    config, end = method.backbones.config, method.vocabulary.marks.end
    published = pretrained.published_config(config) | {"bos_token_id": end, "eos_token_id": end}
    for place, params in _for_transformers(method, folder):
        export.write_huggingface(place, published, config.to_tensors(params))
    use = f"Each folder loads with transformers' `AutoModelForCausalLM`. {PROMPTS}"
    export.describe(method.store.workdir, folder, "huggingface", use)


def peft(method: Method, folder: Path) -> None:
    workdir = method.store.workdir
    if not (base := read_run_config(workdir).get(BASE)):
        raise UserError(
            f"{workdir} names no published model under adapters; use --format=huggingface"
        )
    for place, params in _for_transformers(method, folder):
        options, tensors = to_peft(method.backbones.config, params, base)
        files.write_json(place / "adapter_config.json", options)
        export.write_tensors(place / "adapter_model.safetensors", tensors)
    use = f"Each folder loads with PEFT's `AutoPeftModelForCausalLM`. {PROMPTS}"
    export.describe(workdir, folder, "peft", use)


def stablehlo(method: Method, folder: Path) -> None:
    config, limits, marks = method.backbones.config, method.settings.limits, method.vocabulary.marks
    if not isinstance(method, Coins):
        raise UserError(
            f"method={method.settings.method} has no recursion to export; use another --format"
        )
    # Whatever fits these shapes fits the model's window, so the program needs no check of its own.
    width = slot_width(limits.sentence)
    room = config.window - 3 - max(width + 1 + limits.rules, 2 * limits.rules + 3)
    slots, stories = min(SLOTS, room // width), method.settings.decode_batch_size or 16

    # The program would round its weights to integers anew at each call.
    stepper, portable = method.make_stepper(), dataclasses.replace(config, int8=False)

    def recursion(params: PyTree, *drafts: jax.Array) -> dict[str, jax.Array]:
        models = (portable.for_decoding(params[name]) for name in method.model_names)
        steps = recurse(*models, Drafts(*drafts), stepper, context_length=slots * width + 2)
        return {"sentences": steps.sentences, "rules": steps.rules}

    inputs = {
        "slots": jax.ShapeDtypeStruct((stories, slots, width), jnp.int32),
        "missing": jax.ShapeDtypeStruct((stories, slots), bool),
        "forced": jax.ShapeDtypeStruct((stories, slots - 1, 2, limits.rules), jnp.int32),
        "is_forced": jax.ShapeDtypeStruct((stories, slots - 1, 2), bool),
    }
    params = {name: method.params(name) for name in method.model_names}
    export.write_stablehlo(folder / "recursion.stablehlo", recursion, params, inputs.values())
    export.copy(method.store.workdir, folder, TOKENIZER)
    export.describe(
        method.store.workdir,
        folder,
        "stablehlo",
        "`jax.export.deserialize` reads `recursion.stablehlo`; see coins-jax's `docs/export.md`.",
        dtype=config.dtype,
        inputs={name: array.shape for name, array in inputs.items()},
        markers=dataclasses.asdict(marks),
    )


FORMATS = {
    "orbax": orbax,
    "adapter": adapter,
    "huggingface": huggingface,
    "peft": peft,
    "stablehlo": stablehlo,
}


def write(method: Method, kind: str, output: Path) -> None:
    with outputs.new_folder(output) as folder:
        FORMATS[kind](method, folder)
