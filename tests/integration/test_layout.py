"""The directions of imports, the sizes of folders, and the names that the manual promises."""

import ast
import collections
import pkgutil
import re

import pytest
from runs import ROOT

# A room imports from itself and from those before it.
ROOMS = {
    "coins_jax": [
        "layouts",
        "settings data",
        "inputs models gpt2 packing",
        "training",
        "decoding recursion",
        "evaluation",
        "methods",
        "pipeline api",
        "cli __main__",
    ],
    "erec_jax": [
        "settings data graph",
        "inputs",
        "models",
        "objectives",
        "methods",
        "pipeline api",
        "cli __main__",
    ],
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}".split(".") for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)


def crossings(system):
    """Each file outside `core`, its room, and the room of each of its own system's imports."""
    for path in (ROOT / system).rglob("*.py"):
        room = path.relative_to(ROOT / system).parts[0].removesuffix(".py")
        for package, *inner in imports(path):
            if package == system and inner[0] != "core" and room != "__init__":
                yield path, room, inner[0]


@pytest.mark.parametrize("system", ROOMS)
def test_imports_run_from_the_commands_down_to_the_data(system):
    rank = {room: at for at, rooms in enumerate(ROOMS[system]) for room in rooms.split()}
    found = list(crossings(system))
    assert len(found) > 100
    assert not [(path, used) for path, room, used in found if rank[used] > rank[room]]


@pytest.mark.parametrize("folder", ["coins_jax/core", "erec_jax"])
def test_core_knows_neither_system_and_erec_knows_only_core(folder):
    names = {tuple(n[:2]) for path in (ROOT / folder).rglob("*.py") for n in imports(path)}
    own = "erec_jax" if folder == "erec_jax" else None
    assert {n for n in names if n[0].endswith("_jax") and n[0] != own} == {("coins_jax", "core")}


def test_only_the_registry_knows_the_families():
    for path in (ROOT / "coins_jax").rglob("*.py"):
        assert not [n for n in imports(path) if n[1:2] == ["gpt2"] or "llama" in n], path


def test_nothing_that_writes_a_story_can_reach_the_judge():
    judge = {"judge_models", "judging", "verdicts", "reasoning", "sections"}
    for path, room, _ in crossings("coins_jax"):
        if room not in ("evaluation", "pipeline", "cli"):
            assert not [name for name in imports(path) if judge & {*name}], path


def test_core_knows_no_models_layer_by_name():
    layers = r"token_table|attention_(in|out)|mlp_(in|out)|fusion\b"
    assert not [
        p for p in (ROOT / "coins_jax/core").rglob("*.py") if re.search(layers, p.read_text())
    ]


def test_no_folder_is_crowded():
    modules = (path for system in ROOMS for path in (ROOT / system).rglob("[a-z]*.py"))
    assert max(collections.Counter(path.parent for path in modules).values()) <= 15


@pytest.mark.parametrize(
    "name",
    [
        "data.builders:RocStories",
        "methods.coins:Coins",
        "methods.gpt2:PlainGPT2",
        "methods.one_pass:OnePass",
        "recursion:recurse",
        "recursion:Stepper",
        "gpt2:GPT2",
        "gpt2:bind",
        "packing:Rows",
        "packing:target_states",
        "decoding:generate",
        "training:LanguageLoss",
    ],
)
def test_a_promised_name_is_defined_where_it_was_promised(name):
    if "builders" in name:
        pytest.importorskip("tensorflow_datasets", reason="TFDS has no build for Python 3.15")
    home = "coins_jax.models.backbone" if name == "gpt2:bind" else f"coins_jax.{name.split(':')[0]}"
    assert pkgutil.resolve_name(f"coins_jax.{name}").__module__ == home
