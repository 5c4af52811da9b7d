"""The story systems that `method` chooses among."""

import dataclasses

from etils.epath import Path

from coins_jax.core import configs, registry
from coins_jax.core.nn.precision import resolve_dtype
from coins_jax.core.parallel.mesh import MeshShape
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.models import ModelStore
from coins_jax.core.workflow.stages import TOKENIZER
from coins_jax.inputs.foretelling import Foretelling
from coins_jax.inputs.sequences import Sequencer
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.methods.backbones import Backbones
from coins_jax.methods.base import Method
from coins_jax.models import pretrained
from coins_jax.models.backbone import BackboneConfig
from coins_jax.settings import Settings
from coins_jax.training import Boosts

METHODS = {
    "coins": "coins_jax.methods.coins:Coins",
    "gpt2": "coins_jax.methods.gpt2:PlainGPT2",
    "gpt2_stepwise": "coins_jax.methods.stepwise:StepwiseGPT2",
    "ke": "coins_jax.methods.knowledge:KnowledgeEnhanced",
    "glucose_gpt2": "coins_jax.methods.knowledge:GlucoseGPT2",
    "gpt2_omcs": "coins_jax.methods.knowledge:GPT2OMCS",
    "grf": "coins_jax.methods.grf:GRF",
    "seq2seq": "coins_jax.methods.recurrent:Seq2Seq",
    "ie_ga": "coins_jax.methods.recurrent:IEGA",
}
RECIPES = {"foretell": Foretelling, "paper": Sequencer}


def find(name: str) -> type[Method]:
    return registry.find("coins_jax.methods", METHODS, name)


def configured(
    config: BackboneConfig, settings: Settings, vocabulary: Vocabulary
) -> BackboneConfig:
    """The architecture, with all that a run sets."""
    return dataclasses.replace(
        config,
        dropout=getattr(settings, config.dropout_key),
        dtype=resolve_dtype(settings.dtype),
        int8=settings.dtype == "int8",
        remat=settings.remat,
        rank=settings.adapters.rank,
        added=vocabulary.marks.added,
    )


def create(
    workdir: Path,
    settings: Settings,
    architecture: BackboneConfig,
    vocabulary: Vocabulary,
    hardware: Hardware | None = None,
) -> Method:
    backbones = Backbones(
        configured(architecture, settings, vocabulary),
        ModelStore(workdir, hardware or Hardware.of(settings), pretrained.find),
        Boosts(settings.added_token_boost, settings.adapters),
    )
    sequencer = RECIPES[settings.recipe](vocabulary, settings.limits)
    return find(settings.method)(settings, sequencer, backbones)


def load(
    workdir: Path,
    *,
    dtype: str | None = None,
    batch_size: int = 0,
    hardware: Hardware | None = None,
) -> Method:
    """That of a workdir or an export, on this machine's devices whichever it was trained on."""
    stored = stages.read_run_config(workdir, "coins")
    values = dict(configs.flatten(stored["settings"]))
    values |= {"dtype": dtype or values["dtype"], "decode_batch_size": batch_size}
    settings = dataclasses.replace(
        configs.build(Settings, values), mesh=MeshShape(), rows_per_device=0
    )
    architecture = pretrained.stored_config(stored["architecture"])
    return create(workdir, settings, architecture, Vocabulary.load(workdir / TOKENIZER), hardware)
