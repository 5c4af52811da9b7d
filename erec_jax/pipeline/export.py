"""A trained EREC model as an Orbax folder, as transformers' BERT, or as a StableHLO scorer."""

import jax
import jax.numpy as jnp
from etils.epath import Path
from jaxtyping import Array, Float, Int, PyTree

from coins_jax.core.configs import Dtype
from coins_jax.core.errors import UserError
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.nn.parameters import frozen, select, trainable
from coins_jax.core.workflow import export, outputs, stages
from coins_jax.core.workflow.stages import TOKENIZER
from erec_jax.inputs.packing import Inputs
from erec_jax.inputs.sequences import NO_EVENT
from erec_jax.models import pretrained
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import MODEL
from erec_jax.pipeline.origin import trained_pairs, upstream_params, upstream_stage
from erec_jax.pipeline.prediction import Predictor, open_store
from erec_jax.pipeline.workdir import FINE_TUNING, VECTORS, Setup


def _copy_vectors(setup: Setup, workdir: Path, folder: Path) -> None:
    if setup.method.has_events:
        export.copy(workdir, folder, VECTORS)


def orbax(model: Predictor, workdir: Path, folder: Path) -> None:
    use, shapes = (
        "Give this folder to `erec-jax predict --model`.",
        Architecture(Chooser, model.encoding.config).shapes,
    )
    trained = {FINE_TUNING: lambda: {MODEL: select(model.params, trainable(shapes))}}
    stored = stages.read_run_config(workdir)["settings"]
    if (stage := upstream_stage(workdir)) and not stored["init_from"]:
        use += " `train` takes it as `init_from`."
        trained[stage] = lambda: {MODEL: upstream_params(model.setup, open_store(workdir))}
    _copy_vectors(model.setup, workdir, folder)
    export.describe(workdir, folder, "orbax", use)
    base = select(model.params, frozen(shapes))
    export.write_orbax(workdir, folder, trained, base, pairs=sorted(trained_pairs(workdir)))


def huggingface(model: Predictor, workdir: Path, folder: Path) -> None:
    setup = model.setup
    if setup.method.has_events:
        raise UserError(
            "transformers has no class for EREC's K-Encoder, and without it the scores would be "
            "wrong; use --format=orbax or stablehlo, or export a run of a method without events"
        )
    if setup.bert.cloze:
        raise UserError(
            "transformers' models for multiple choice score at [CLS], and this one at a blank; "
            "use --format=orbax or stablehlo, or export a run with pooling=cls"
        )
    names = (f"{name}_token" for name in ("pad", "unk", "cls", "sep", "mask"))
    tokenizer = dict(zip(names, setup.vocabulary.special, strict=True)) | {
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "model_max_length": setup.bert.window,
    }
    tensors = pretrained.to_tensors(jax.device_get(model.params), setup.bert)
    config = pretrained.published_config(setup.bert)
    export.write_huggingface(folder, config, tensors)
    export.write_tokenizer(workdir, folder, tokenizer)
    use = (
        "It loads with transformers' `AutoModelForMultipleChoice` and `AutoTokenizer`. Each "
        "alternative is a pair of texts, the cause or the story's beginning first."
    )
    export.describe(workdir, folder, "huggingface", use)


def _one_pair_a_row(
    tokens: Int[Array, "pairs length"],
    segments: Int[Array, "pairs length"],
    events: Int[Array, "pairs length"],
    between: int,
) -> Inputs:
    """Every token has an event slot. One below zero is padding, and `between` parts the texts."""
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
        event_second=places > (tokens == between).argmax(1, keepdims=True),
    )


def stablehlo(model: Predictor, workdir: Path, folder: Path) -> None:
    setup, chooser = model.setup, Architecture(Chooser, model.encoding.config)

    def scorer(
        params: PyTree, tokens: Array, segments: Array, events: Array
    ) -> Float[Array, " pairs"]:
        inputs = _one_pair_a_row(tokens, segments, events, setup.vocabulary.middle[-1])
        is_valid = jnp.array(True)
        if setup.bert.cloze:
            is_blank = tokens == setup.vocabulary.mask
            inputs = inputs._replace(scored=is_blank.argmax(1, keepdims=True))
            is_valid = is_blank.sum(1) == 1
        scores = chooser.bind(params[MODEL]).scores(inputs, params["event_table"], Dropout())
        return jnp.where(is_valid, scores[:, 0], jnp.nan)

    shape = jax.export.symbolic_shape(
        "pairs, length", constraints=[f"length <= {setup.bert.window}"]
    )
    params = {MODEL: model.params, "event_table": model.encoding.table}
    inputs = [jax.ShapeDtypeStruct(shape, jnp.int32)] * 3
    export.write_stablehlo(folder / "scorer.stablehlo", scorer, params, inputs)
    export.copy(workdir, folder, TOKENIZER)
    _copy_vectors(setup, workdir, folder)
    export.describe(
        workdir,
        folder,
        "stablehlo",
        "`jax.export.deserialize` reads `scorer.stablehlo`; see coins-jax's `docs/export.md`.",
        dtype=setup.bert.dtype,
        tagger=setup.tagger,
        alignment=setup.alignment,
        pooling=setup.bert.pooling,
    )


FORMATS = {"orbax": orbax, "huggingface": huggingface, "stablehlo": stablehlo}


def write(workdir: Path, kind: str, output: Path, dtype: Dtype | None) -> None:
    model = Predictor.load(workdir, dtype)
    with outputs.new_folder(output) as folder:
        FORMATS[kind](model, workdir, folder)
