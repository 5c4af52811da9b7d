"""What both systems' exports share: the Orbax folder, files for other tools, and the model card."""

import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils.epath import Path
from flax import traverse_util
from jaxtyping import PyTree

from coins_jax.core import configs, files, mesh, stages
from coins_jax.core.checkpoints import Checkpoint
from coins_jax.core.stages import CONFIG, HISTORY, RECORD, RESULTS, TOKENIZER

PLATFORMS = ("cpu", "cuda", "tpu")
CARD, MANIFEST, WEIGHTS = "README.md", "export.json", "weights.safetensors"


def copy(source: Path, folder: Path, *names: str | Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).copy(folder / name)


def write_orbax(
    source: Path, folder: Path, trained: Mapping[str, Callable[[], PyTree]], **history: Any
) -> None:
    """A workdir's layout with the `trained` parameters of each stage, and none of its data.

    `history` adds to what the workdir's own says.
    """
    for stage, params in trained.items():
        # As NumPy arrays, which record no mesh.
        Checkpoint(folder / stage).save(jax.device_get(params()))
        copy(source, folder, Path(stage, RECORD))
    copy(source, folder, TOKENIZER, *[RESULTS] * (source / RESULTS).exists())
    files.write_lines(folder / HISTORY, [files.read_json(source / HISTORY) | history])
    config = stages.read_run_config(source)
    config["settings"] = _without_folders(config["settings"])
    # Last: in a bucket, where a killed export stays, this is what makes it one.
    files.write_json(folder / CONFIG, config | {"export": True})


def _without_folders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An export is shared, and where its owner keeps files is nobody's business."""

    def short(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return ",".join(pathlib.PurePath(part).name for part in value.split(","))

    names = {"init_from": settings["init_from"], "model": settings["model"]}
    if names["model"].count("/") == 1 and not Path(names["model"]).expanduser().exists():
        del names["model"]
    data = {key: short(value) for key, value in settings["data"].items()}
    return {**settings, "data": data} | {key: short(value) for key, value in names.items()}


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))


def write_huggingface(
    source: Path,
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Any],
    tokenizer: Mapping[str, Any],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors)
    copy(source, folder, TOKENIZER)
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer}
    files.write_json(folder / "tokenizer_config.json", options)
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
    settings = _without_folders(config["settings"])
    with files.replacing(folder / CARD) as file:
        print(*_card(config["system"], settings, results, use), sep="\n", file=file)


def _row(*cells: Any) -> str:
    # Code spans keep a file's name from being read as Markdown or HTML.
    plain = (" ".join(str(cell).replace("`", "'").replace("|", "\\|").split()) for cell in cells)
    return "| " + " | ".join(f"`{cell}`" if cell else "" for cell in plain) + " |"


def _card(
    system: str, settings: Mapping[str, Any], results: Mapping[str, Any] | None, use: str
) -> Iterator[str]:
    yield f"# {system.upper()}: method `{settings['method']}`, task `{settings['task']}`\n"
    yield f"An English model trained with coins-jax. {use}\n"
    yield "The licences of its starting model and of its data apply to it.\n\n## Data and scores\n"
    if results:
        if results["data"]["bundled_sample"]:
            yield "It saw only the bundled, model-written sample, so its scores mean nothing.\n"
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
    yield "\n## Settings\n\n| Key | Value |\n|---|---|"
    yield from (_row(key, value) for key, value in configs.flatten(settings) if value != "")
