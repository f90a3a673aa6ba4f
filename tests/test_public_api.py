"""What the manual shows is promised. public_api.txt pins those names and signatures, and no others."""

import inspect
import re

import fmpt
from tests.programs import ROOT

PINNED = (ROOT / "tests/public_api.txt").read_text().splitlines()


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


def test_public_names_and_signatures():
    assert sorted(public_lines()) == sorted(PINNED)


def test_the_manual_shows_each_pinned_name():
    pages = "\n".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
    shown = set(re.findall(r"\w+", " ".join(re.findall("```.*?```|`[^`]+`", pages, re.DOTALL))))
    names = {re.sub(r"(\.__\w+__)?(\(.*)?$", "", line) for line in PINNED}
    assert [name for name in names if name.rpartition(".")[2] not in shown] == []


def test_public_modules_can_be_imported_from():
    from fmpt.optim import adamw
    from fmpt.schedules import cosine

    assert (adamw, cosine) == (fmpt.optim.adamw, fmpt.schedules.cosine)
