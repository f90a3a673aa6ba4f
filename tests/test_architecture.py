"""The package keeps its shape: layers below, one folder for each feature above, and a core that names none."""

import ast
import functools
import graphlib
import re

import pytest

from fmpt.transforms import Depth
from tests.programs import ROOT

# From the bottom. A part imports only those before it.
LAYERS = [
    *("errors", "_compat", "report"),
    "ops",
    *("runtime", "runtime.lazy"),
    *("sharding", "sharding.comm", "sharding.layout", "sharding.collectives"),
    *("model.huggingface", "model"),
    *("reductions", "positions"),
    "pretrained",
    *("optim", "schedules"),
    "state",
    "step",
    *("whole", "experts"),
    "transforms",
    *("build", "checkpoint"),
    "attached",
    *("loop.data", "loop.identity", "loop", "callbacks"),
    "tools",
    *("integrations.configs", "__init__"),
    *("integrations", "cli"),
]
TRANSFORMS = {depth.name.lower() for depth in Depth}
DEPTHS = "fmpt.transforms.__init__"  # which imports nothing
FRONT_ENDS = "fmpt.integrations.lightning", "fmpt.integrations.transformers", "fmpt.integrations.front_ends"
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "fmpt").rglob("*.py")}


def is_only_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


@functools.cache
def imports(path, for_types=True):
    tree, found = ast.parse(path.read_text()), set()
    tree.body = [node for node in tree.body if for_types or not is_only_for_types(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", alias.name)
                options = [f"{module}.{alias.name}", f"{module}.{alias.name}.__init__", module, f"{module}.__init__"]
                found.update([name for name in options if name in FILES][:1])
    return found


EDGES = sorted({(module, used) for module, path in FILES.items() for used in imports(path)})


def layer_of(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"fmpt.{name}.")), key=len))


def test_folders_import_only_downwards():
    assert ("fmpt.step.step", "fmpt.step.gradients") in EDGES
    assert [(module, used) for module, used in EDGES if layer_of(used) > layer_of(module)] == []


def test_neither_files_nor_folders_import_in_a_cycle():
    files, folders = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for module, used in EDGES:
        if used in imports(FILES[module], for_types=False):
            files.add(module, used)
        elif FILES[used].parent in FILES[module].parents:  # a part may name the type of what it is a part of
            continue
        if FILES[module].parent not in (FILES[used].parent, ROOT / "fmpt") and used != DEPTHS:
            folders.add(FILES[module].parent, FILES[used].parent)
    assert len(list(files.static_order())) > 100 and len(list(folders.static_order())) > 20


def test_no_transform_imports_another_but_compile_which_traces_split_layers():
    between = [pair for pair in EDGES if all(module.startswith("fmpt.transforms.") for module in pair)]
    pairs = {(module.split(".")[2], used.split(".")[2]) for module, used in between}
    assert {(first, second) for first, second in pairs if second not in (first, "__init__")} == {
        ("compile", "tensor_parallel")
    }


def test_each_file_says_what_it_is_for_and_the_tests_mirror_the_folders():
    assert [module for module, path in FILES.items() if not ast.get_docstring(ast.parse(path.read_text()))] == []
    for package in (ROOT / "fmpt").glob("*/__init__.py"):
        assert list((ROOT / "tests" / package.parent.name).glob("test_*.py")), package


def own_names(tree):
    """The names that a module defines or assigns."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_no_module_uses_a_private_name_of_another_or_of_torch():
    of_named_tuples_and_python = {"_replace", "_asdict", "_make", "_exit", "_current_frames"}
    for module, path in FILES.items():
        tree = ast.parse(path.read_text())
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                used |= {*node.module.split("."), *(alias.name for alias in node.names)}
        private = {name for name in used if name.startswith("_") and not name.endswith("__")}
        private -= {*own_names(tree), *of_named_tuples_and_python, "_compat", "_fields"}
        if module.startswith(FRONT_ENDS):  # they override their libraries' private methods, and use none of fmpt's
            assert {name.split(".")[1] for name in imports(path)} <= {"__init__", "integrations"}, module
            continue
        assert module == "fmpt._compat" or not private, (module, private)


def transforms_named_in(source):
    """The pipeline and amp as words anywhere, and any transform as an identifier or as a string of its own."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", source).lower())
    found = {word for word in words if word == "amp" or word.startswith("pipelin")}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("re", "itertools"):
            continue
        named = [getattr(node, field, None) for field in ("id", "attr", "name", "arg", "value")]
        found |= TRANSFORMS.intersection(name for name in named if isinstance(name, str))
    return found


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("x = 1  # for a pipeline", {"pipeline"}),
        ("class PipelineStage: uses_amp = True", {"pipeline", "amp"}),
        ("if transform.name in ('remat', 'mine'): policy.offload", {"remat", "offload"}),
        ("re.compile('example'); x.clamp(0)", set()),
    ],
)
def test_the_search_for_transforms_finds_them(source, named):
    assert transforms_named_in(source) == named


def test_the_core_names_no_transform_but_as_data_in_the_layout():
    core = {module: path for module, path in FILES.items() if layer_of(module) <= LAYERS.index("step")}
    assert {"fmpt.sharding.comm.mesh", "fmpt.step.step", "fmpt.model.binding"} <= core.keys()
    del core["fmpt._compat"]  # it has torch's own names
    for module, path in core.items():
        as_data = {"offload"} if module.startswith("fmpt.sharding.layout.") else set()
        assert transforms_named_in(path.read_text()) <= as_data, module


def test_only_the_sharding_layer_and_the_tools_ask_what_is_sharded():
    for module, path in FILES.items():
        if module.startswith(("fmpt.step", "fmpt.runtime", "fmpt.model")):
            attributes = {
                node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
            }
            assert not attributes & {"sharded", "staged", "stage"}, module


def test_each_public_function_has_a_docstring():
    lacking = []
    for module, path in FILES.items():
        tree = ast.parse(path.read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
        for node in [node for scope in (tree, *classes) for node in scope.body]:
            if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and not ast.get_docstring(node):
                is_described_elsewhere = re.search(
                    r"overload|\.setter", " ".join(map(ast.unparse, node.decorator_list))
                )
                lacking += [] if is_described_elsewhere else [f"{module}.{node.name}"]
    assert lacking == []
