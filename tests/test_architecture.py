"""The package keeps its shape, and the public names and signatures stay as they were released."""

import ast
import functools
import graphlib
import inspect

import fmpt
from tests.programs import ROOT

# From the bottom. A part imports only those in earlier rows, and those before it in its own.
LAYERS = [
    *("errors", "_compat", "report"),
    "ops",
    *("runtime", "runtime.lazy"),
    *("sharding", "sharding.comm", "sharding.layout", "sharding.collectives"),
    *("model.huggingface", "model"),
    "pretrained",
    *("optim", "schedules"),
    "state",
    "step",
    "transforms",
    *("build", "checkpoint"),
    "attached",
    *("loop", "callbacks"),
    "tools",
    *("integrations.configs", "__init__"),
    *("integrations", "cli"),
]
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
    from fmpt.optim import adamw
    from fmpt.schedules import cosine

    assert (adamw, cosine) == (fmpt.optim.adamw, fmpt.schedules.cosine)
