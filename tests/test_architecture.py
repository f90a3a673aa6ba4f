"""Imports point one way, and the public names and signatures stay as they were released."""

import ast
import graphlib
import inspect

import fmpt
from tests.programs import ROOT

LAYERS = [
    "_compat errors table shadow",
    "ops",
    "sharding",
    "model",
    "core",
    "transforms",
    "build",
    "checkpoint",
    "importers tools",
    "__init__",
    "cli",
]
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "fmpt").rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", alias.name)
                options = [f"{module}.{alias.name}", f"{module}.{alias.name}.__init__", module, f"{module}.__init__"]
                yield from [name for name in options if name in FILES][:1]


def layer(module):
    return next((at for at, names in enumerate(LAYERS) if module.split(".")[1] in names.split()), LAYERS.index("core"))


def test_imports_point_one_way():
    graph = {module: set(imports(path)) for module, path in FILES.items()}
    assert "fmpt.passes" in graph["fmpt.step"]
    graphlib.TopologicalSorter(graph).prepare()
    for module, used in graph.items():
        assert all(layer(other) <= layer(module) for other in used), module
        if module.startswith("fmpt.transforms.") and not module.endswith("__init__"):
            assert not any(other.startswith("fmpt.transforms") for other in used), module
        assert ast.get_docstring(ast.parse(FILES[module].read_text())), module


def public(owner, prefix, names):
    for name in names:
        value = getattr(owner, name, None)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.", value.__all__)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{prefix}{name}({', '.join(base.__name__ for base in value.__bases__)})"
        elif inspect.isclass(value):
            members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
            yield from public(value, f"{prefix}{name}.", sorted(m for m in members if m[0] != "_" or m == "__call__"))
            yield from public(value, f"{prefix}{name}.", ["__init__"] * (name in ("Microbatches", "Transform")))
        elif inspect.isfunction(value):
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            yield f"{prefix}{name}{inspect.Signature(parameters)}"
        else:
            yield prefix + name


def test_public_names_and_signatures():
    assert list(public(fmpt, "fmpt.", fmpt.__all__)) == (ROOT / "tests/public_api.txt").read_text().splitlines()
