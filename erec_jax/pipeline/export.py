"""A trained EREC model as an Orbax folder, as transformers' BERT, or as a StableHLO scorer."""

import jax
import jax.numpy as jnp
from etils.epath import Path
from jaxtyping import Array, Float, Int, PyTree

from coins_jax.core import export, files, stages
from coins_jax.core.configs import Dtype
from coins_jax.core.errors import UserError
from coins_jax.core.layers import Dropout
from coins_jax.core.stages import TOKENIZER
from erec_jax import pretrained
from erec_jax.choice import Chooser
from erec_jax.origin import trained_pairs, upstream_params, upstream_stage
from erec_jax.packing import Inputs
from erec_jax.run import FINE_TUNING, VECTORS, Run
from erec_jax.sequences import NO_EVENT
from erec_jax.training import MODEL, Architecture


def _copy_vectors(run: Run, folder: Path) -> None:
    if run.method.has_events:
        export.copy(run.workdir, folder, VECTORS)


def orbax(run: Run, folder: Path) -> None:
    use = "Give this folder to `erec-jax predict --model`."
    trained = {FINE_TUNING: lambda: {MODEL: run.params}}
    history, stored = {}, stages.read_run_config(run.workdir)["settings"]
    if (stage := upstream_stage(run)) and not stored["init_from"]:
        use += " `train` takes it as `init_from`."
        trained[stage] = lambda: {MODEL: upstream_params(run)}
        history["pairs"] = sorted(trained_pairs(run))
    _copy_vectors(run, folder)
    export.describe(run.workdir, folder, "orbax", use)
    export.write_orbax(run.workdir, folder, trained, **history)


def huggingface(run: Run, folder: Path) -> None:
    if run.method.has_events:
        raise UserError(
            "transformers has no class for EREC's K-Encoder, and without it the scores would be "
            "wrong; use --format=orbax or stablehlo, or export a run of a method without events"
        )
    if run.bert.cloze:
        raise UserError(
            "transformers' models for multiple choice score at [CLS], and this one at a blank; "
            "use --format=orbax or stablehlo, or export a run with pooling=cls"
        )
    names = (f"{name}_token" for name in ("pad", "unk", "cls", "sep", "mask"))
    tokenizer = dict(zip(names, run.vocabulary.special, strict=True)) | {
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "model_max_length": run.bert.window,
    }
    tensors = pretrained.to_tensors(jax.device_get(run.params), run.bert)
    config = pretrained.published_config(run.bert)
    export.write_huggingface(run.workdir, folder, config, tensors, tokenizer)
    use = (
        "It loads with transformers' `AutoModelForMultipleChoice` and `AutoTokenizer`. Each "
        "alternative is a pair of texts, the cause or the story's beginning first."
    )
    export.describe(run.workdir, folder, "huggingface", use)


def _one_pair_a_row(
    tokens: Int[Array, "pairs length"],
    segments: Int[Array, "pairs length"],
    events: Int[Array, "pairs length"],
) -> Inputs:
    """Every token has an event slot. A token below zero is padding."""
    places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return Inputs(
        tokens=tokens.clip(0),
        positions=places,
        segments=segments.clip(0),
        sequence=(tokens >= 0).astype(jnp.int32),
        scored=places[:, :1],
        event_places=places,
        event_ids=events + 1,
        event_live=(events != NO_EVENT) | (places == 0),
    )


def stablehlo(run: Run, folder: Path) -> None:
    chooser = Architecture(Chooser, run.config)

    def scorer(params: PyTree, *pairs: Array) -> Float[Array, " pairs"]:
        inputs, is_valid = _one_pair_a_row(*pairs), jnp.array(True)
        if run.bert.cloze:
            is_blank = pairs[0] == run.vocabulary.mask
            inputs = inputs._replace(scored=is_blank.argmax(1, keepdims=True))
            is_valid = is_blank.sum(1) == 1
        scores = chooser.bind(params[MODEL]).scores(inputs, params["event_table"], Dropout())
        return jnp.where(is_valid, scores[:, 0], jnp.nan)

    shape = jax.export.symbolic_shape("pairs, length", constraints=[f"length <= {run.bert.window}"])
    params = {MODEL: run.params, "event_table": run.table}
    inputs = [jax.ShapeDtypeStruct(shape, jnp.int32)] * 3
    export.write_stablehlo(folder / "scorer.stablehlo", scorer, params, inputs)
    export.copy(run.workdir, folder, TOKENIZER)
    _copy_vectors(run, folder)
    export.describe(
        run.workdir,
        folder,
        "stablehlo",
        "`jax.export.deserialize` reads `scorer.stablehlo`; see coins-jax's `docs/export.md`.",
        dtype=run.config.dtype,
        tagger=run.kind.tagger,
        alignment=run.kind.alignment,
        pooling=run.bert.pooling,
    )


def write(model: Path, kind: str, output: Path, dtype: Dtype | None) -> None:
    run = Run.open(model, dtype=dtype)
    with files.new_folder(output) as folder:
        {"orbax": orbax, "huggingface": huggingface, "stablehlo": stablehlo}[kind](run, folder)
