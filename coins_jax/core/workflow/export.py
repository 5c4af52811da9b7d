"""What both systems' exports share: the Orbax folder, files for other tools, and the model card."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils.epath import Path
from flax import traverse_util
from jaxtyping import PyTree

from coins_jax.core import configs
from coins_jax.core.io import files
from coins_jax.core.nn.pretrained import is_on_hub
from coins_jax.core.parallel import mesh
from coins_jax.core.training.checkpoints import Checkpoint
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.origins import earlier_runs, without_folders
from coins_jax.core.workflow.stages import (
    BASE,
    CARD,
    CONFIG,
    HISTORY,
    MANIFEST,
    RECORD,
    RESULTS,
    TOKENIZER,
)

PLATFORMS = ("cpu", "cuda", "tpu")
WEIGHTS = "weights.safetensors"


def copy(source: Path, folder: Path, *names: str | Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).copy(folder / name)


def write_orbax(
    source: Path,
    folder: Path,
    trained: Mapping[str, Callable[[], PyTree]],
    base: PyTree,
    *,
    compress: bool = False,
    **history: Any,
) -> None:
    """A workdir's layout with the `trained` parameters of each stage, and none of its data.

    The frozen `base` is copied, so that the export stands alone. `history` adds to what the
    workdir's own says.
    """
    if base:
        Checkpoint(folder / BASE).save({BASE: jax.device_get(base)})
        files.write_json(folder / BASE / RECORD, {"summary": {}})
    for stage, params in trained.items():
        # As NumPy arrays, which record no mesh.
        Checkpoint(folder / stage, compress).save(jax.device_get(params()))
        copy(source, folder, Path(stage, RECORD))
    copy(source, folder, TOKENIZER, *[RESULTS] * (source / RESULTS).exists())
    files.write_lines(folder / HISTORY, [files.read_json(source / HISTORY) | history])
    config = stages.read_run_config(source)
    config["settings"] = without_folders(config["settings"])
    if config.get(BASE) and not is_on_hub(config[BASE]):
        del config[BASE]
    # Last: in a bucket, where a killed export stays, this is what makes it one.
    files.write_json(
        folder / CONFIG, config | {"export": True, "earlier_runs": earlier_runs(source)}
    )


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))


def write_tokenizer(source: Path, folder: Path, options: Mapping[str, Any]) -> None:
    copy(source, folder, TOKENIZER)
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **options}
    files.write_json(folder / "tokenizer_config.json", options)


def write_huggingface(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    write_tensors(folder / "model.safetensors", tensors)
    files.write_json(folder / "config.json", {**config, "dtype": "float32"})


def write_stablehlo(
    path: Path,
    function: Callable[..., PyTree],
    params: PyTree,
    inputs: Iterable[jax.ShapeDtypeStruct],
) -> None:
    """`function(params, *inputs)` as a program that takes the flat dictionary of `WEIGHTS`.

    Weights are arguments because a serialised program may not pass 2 GB.
    """
    flat = traverse_util.flatten_dict(jax.device_get(params))
    names = {key: ".".join(map(str, key)) for key in flat}
    weights = {names[key]: array for key, array in flat.items()}

    def program(weights: dict[str, jax.Array], *inputs: jax.Array) -> PyTree:
        params = traverse_util.unflatten_dict({key: weights[name] for key, name in names.items()})

        def shaped_for(backend: str) -> Callable[[], PyTree]:
            def branch() -> PyTree:
                with mesh.target(backend):
                    return function(params, *inputs)

            return branch

        return jax.lax.platform_dependent(cpu=shaped_for("cpu"), default=shaped_for("tpu"))

    # Tracebacks would carry this machine's paths into the file.
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        exported = jax.export.export(jax.jit(program), platforms=PLATFORMS)(weights, *inputs)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    path.write_bytes(bytes(exported.serialize()))
    write_tensors(path.parent / WEIGHTS, weights)


def describe(source: Path, folder: Path, kind: str, use: str, **facts: Any) -> None:
    """Writes the model card, and the manifest with any `facts` that a reader of the files needs."""
    config = stages.read_run_config(source)
    manifest = {"format": kind, "format_version": stages.FORMAT_VERSION, "system": config["system"]}
    files.write_json(folder / MANIFEST, manifest | facts)
    results = files.read_json(source / RESULTS) if (source / RESULTS).exists() else None
    settings = without_folders(config["settings"])
    with files.replacing(folder / CARD) as file:
        print(
            *_card(config["system"], settings, results, earlier_runs(source), use),
            sep="\n",
            file=file,
        )


def _row(*cells: Any) -> str:
    # Code spans keep a file's name from being read as Markdown or HTML.
    plain = (" ".join(str(cell).replace("`", "'").replace("|", "\\|").split()) for cell in cells)
    return "| " + " | ".join(f"`{cell}`" if cell else "" for cell in plain) + " |"


def _earlier_row(run: Mapping[str, Any]) -> str:
    if not run:
        return _row("", "", "not recorded", "")
    named = ", ".join(f"{key}: {name}" for key, name in run["data"].items())
    data = "the bundled, model-written sample" if run["bundled_sample"] else named
    sizes = ", ".join(f"{name} {split['size']}" for name, split in run["splits"].items())
    return _row(run["method"], run["began_from"], data, sizes)


def _card(
    system: str,
    settings: Mapping[str, Any],
    results: Mapping[str, Any] | None,
    earlier: Sequence[Mapping[str, Any]],
    use: str,
) -> Iterator[str]:
    # What the hub reads.
    yield f"---\nlanguage: en\ntags: [coins-jax, {system}]\n---\n"
    yield f"# {system.upper()}: method `{settings['method']}`, task `{settings['task']}`\n"
    yield f"An English model trained with coins-jax. {use}\n"
    yield "The licences of its starting model and of its data apply to it.\n\n## Data and scores\n"
    if settings["data"]["sample"]:
        only = "" if earlier else " and nothing else"
        yield f"It was trained on the bundled, model-written data{only}. Its scores are on more of"
        yield "that, so they say nothing about real data.\n"
    if results:
        yield "| Split | Size | Hash |\n|---|---|---|"
        for name, split in results["data"]["splits"].items():
            yield _row(name, split["size"], split["hash"])
        yield f"\nOn the test split, from one run with seed {settings['seed']}:\n"
        yield "| Metric | Score | 95% interval |\n|---|---|---|"
        for name, score in results["test"].items():
            interval = results["intervals"]["test"].get(name, ())
            yield _row(name, f"{score:.2f}", " to ".join(f"{bound:.2f}" for bound in interval))
    else:
        yield "The run had not been scored when it was exported."
    if earlier:
        yield "\n## Earlier training\n\nIt began from these runs, the latest first.\n"
        yield "| Method | Began from | Data | Sizes |\n|---|---|---|---|"
        yield from map(_earlier_row, earlier)
    yield "\n## Settings\n\n| Key | Value |\n|---|---|"
    yield from (_row(key, value) for key, value in configs.flatten(settings) if value != "")
