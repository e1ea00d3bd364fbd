"""The rules of docs/development.md that the source itself can be checked against."""

import ast
import importlib.util
import re

from .helpers import ROOT

SOURCE = ROOT / "src" / "trainguard"
# A module may import from its own layer and from those above it in this list.
LAYERS = [
    "compat callers reach threads tree failures randomness device incidents.text incidents.codes",
    "patching progress",
    "effects",
    "parallel",
    "incidents.record incidents.position incidents.findings",
    "batch.layout",
    "settings",
    "policy incidents.budget",
    "batch layouts",
    "watch.batch_info watch.marks watch.handouts watch.tracker watch.training",
    "watch.loader_passes",
    "incidents",
    # `watch` hands over to the other three, and they read its records.
    "watch explain losses monitors",
    "internals",
    "guard",
    "integrations tools",
    "cli __init__ __main__",
]
# What all losses share, and what all layouts do.
SHARED = ("losses.masking", "layouts.view")


def modules():
    for path in sorted(SOURCE.rglob("*.py")):
        yield ".".join(path.relative_to(SOURCE).with_suffix("").parts), path


def layer_of(name):
    parts = [(part, number) for number, layer in enumerate(LAYERS) for part in layer.split()]
    return max((len(p), n) for p, n in parts if f"{name}.".startswith(f"{p}."))[1]


def imports_of(name, path):
    known = {module.removesuffix(".__init__"): module for module, _ in modules()}
    package = f"trainguard.{name}".rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, package).partition(".")[2]
            for alias in node.names:
                yield known.get(f"{base}.{alias.name}".lstrip(".")) or known[base or "__init__"]


def test_imports_point_one_way():
    graph = {name: set(imports_of(name, path)) for name, path in modules()}
    assert "losses.masking" in graph["losses.torch_ctc"]
    upward = [(a, b) for a, each in graph.items() for b in each if layer_of(b) > layer_of(a)]
    assert upward == []
    while leaves := {name for name, imports in graph.items() if not imports & graph.keys()}:
        graph = {name: imports for name, imports in graph.items() if name not in leaves}
    assert graph == {}, "these modules are on a cycle, or import one that is"


def test_only_the_policy_reads_the_mode_and_sets_an_action():
    reads = re.compile(r"settings\.(mode|overrides|sync)\b|\baction=(?!\"(append|store))")
    assert [name for name, path in modules() if reads.search(path.read_text())] == ["policy"]


def test_losses_and_layouts_never_read_the_settings():
    for name, path in modules():
        if name.startswith(("losses.", "layouts.")) and name not in SHARED:
            assert not re.search(r"\b(policy|settings)\b", path.read_text()), name


def test_only_the_tracker_assigns_to_what_is_known_of_a_batch():
    assigns = re.compile(r"\b(info|owner)\.\w+(, \w+\.\w+)* ([-+|]?=) |\b(info|owner)\.\w+\.add\(")
    found = [name for name, path in modules() if assigns.search(path.read_text())]
    assert found == ["watch.tracker"]
