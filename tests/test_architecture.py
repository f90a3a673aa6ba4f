"""The package keeps its shape, and the public names and signatures stay as they were released."""

import ast
import graphlib
import inspect

import fmpt
from tests.programs import ROOT

USERS_OF_TRANSFORMS = (
    "fmpt.__init__",
    "fmpt.build",
    "fmpt.transforms.__init__",
    "fmpt.tools.laws",
    "fmpt.tools.plan",
    "fmpt.integrations.configs",
)
FRONT_ENDS = "fmpt.integrations.lightning", "fmpt.integrations.transformers", "fmpt.integrations.front_ends"
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "fmpt").rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", alias.name)
                options = [f"{module}.{alias.name}", f"{module}.{alias.name}.__init__", module, f"{module}.__init__"]
                yield from [name for name in options if name in FILES][:1]


def test_imports_point_one_way():
    graph = {module: set(imports(path)) for module, path in FILES.items()}
    assert "fmpt.runtime.gradients" in graph["fmpt.step"]
    graphlib.TopologicalSorter(graph).prepare()
    for module, used in graph.items():
        assert ast.get_docstring(ast.parse(FILES[module].read_text())), module
        if module.startswith("fmpt.ops."):
            assert all(other.startswith(("fmpt.ops.", "fmpt._compat")) for other in used), module
        if any(other.startswith("fmpt.transforms.") for other in used):
            assert module.startswith(USERS_OF_TRANSFORMS), module


def test_the_top_of_the_package_is_short_and_the_tests_mirror_it():
    top = {"__init__", "_compat", "build", "cli", "errors", "state", "step"}
    assert {path.stem for path in (ROOT / "fmpt").glob("*.py")} == top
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
    of_named_tuples_and_python = {"_replace", "_asdict", "_make", "_exit"}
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


def test_the_plain_step_and_the_tools_name_no_transform_and_no_slot():
    names = {
        "amp",
        "clip",
        "accumulate",
        "remat",
        "compile",
        "fuse",
        "compact",
        "quantize",
        "unpad",
        "offload",
        "zero_shard",
        "tensor_parallel",
    }
    for module, path in FILES.items():
        if module.startswith(("fmpt.step", "fmpt.runtime", "fmpt.model", "fmpt.tools")):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Compare):
                    assert getattr(node.comparators[0], "value", None) not in names, module
                if isinstance(node, ast.Attribute) and not module.startswith("fmpt.tools"):
                    assert node.attr not in ("sharded", "offload"), module


def public(owner, prefix, names):
    for name in names:
        value = getattr(owner, name, None)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.", value.__all__)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{prefix}{name}({', '.join(base.__name__ for base in value.__bases__)})"
        elif inspect.isclass(value) and prefix == "fmpt.optim.":  # of these, only making one is public
            yield from public(value, f"{prefix}{name}.", ["__init__"])
        elif inspect.isclass(value):
            members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
            members |= set(value.__annotations__) if name == "Attached" else set()
            yield from public(value, f"{prefix}{name}.", sorted(m for m in members if m[0] != "_" or m == "__call__"))
            yield from public(value, f"{prefix}{name}.", ["__init__"] * (name in ("Microbatches", "Sum", "Transform")))
        elif inspect.isfunction(value):
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            yield f"{prefix}{name}{inspect.Signature(parameters)}"
        else:
            yield prefix + name


def public_lines():
    yield from public(fmpt, "fmpt.", fmpt.__all__)
    yield from public(fmpt.integrations.transformers, "fmpt.integrations.transformers.", ["with_fmpt"])
    strategy = fmpt.integrations.lightning.FmptStrategy
    yield from public(strategy, "fmpt.integrations.lightning.FmptStrategy.", ["__init__"])


def extends(new, old):
    """Whether a signature only adds arguments with defaults, after those that a call may give by place."""
    kept, _, last = old.removesuffix(")").partition(", **")
    ending = f", **{last})" if last else ")"
    if not (new.startswith(f"{kept}, ") and new.endswith(ending)):
        return False
    added = ast.parse(f"def f({new[len(kept) + 2 : -len(ending)]}): pass").body[0].args
    return len(added.args) == len(added.defaults) and None not in added.kw_defaults


def test_public_names_and_signatures():
    """The file has today's, and each earlier form that was released."""
    present, pinned = set(public_lines()), set((ROOT / "tests/public_api.txt").read_text().splitlines())
    assert present <= pinned
    assert [old for old in pinned - present if not any(extends(new, old) for new in present)] == []


def test_public_modules_can_be_imported_from():
    from fmpt.schedules import cosine

    from fmpt.optim import adamw

    assert (adamw, cosine) == (fmpt.optim.adamw, fmpt.schedules.cosine)
