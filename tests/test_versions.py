"""The ranges in pyproject.toml and in docs/hugging-face.md are true. The long profile installs their ends."""

import importlib.metadata
import runpy
import shutil
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import peft
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import fmpt
from tests import models
from tests.programs import ROOT, python
from tests.test_docs import code

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ["plot", "lightning", "trainer", "quantize", "examples"]
FOR_PYTEST = ["pytest", "pytest-timeout", "hypothesis", "nbclient"]


def floors(requirements):
    """By package, the least version that is admitted."""
    found = {}
    for requirement in map(Requirement, requirements):
        if requirement.name != "fmpt":
            (found[requirement.name],) = (each.version for each in requirement.specifier if each.operator == ">=")
    return found


CORE = floors(PROJECT["dependencies"])
OF_EXTRAS = floors(line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra])
RANGES = {each.name: each for lines in PROJECT["optional-dependencies"].values() for each in map(Requirement, lines)}
FRONT_ENDS = {  # their packages, and their tests
    "lightning": (["lightning"], ["test_lightning*.py"]),
    "trainer": (["transformers", "accelerate", "trl"], ["test_trainer*.py", "test_trl*.py"]),
}


class Environment:
    """A new venv. It also sees the packages of `base`, which saves installing torch again."""

    def __init__(self, folder, base=None):
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        if base:
            (self.site / "base.pth").write_text(str(base.site))

    @classmethod
    def like_this_one(cls, folder, without):
        """One with this checkout, and with all that is installed here but some packages."""
        (links := folder / "site-packages").mkdir()  # by that name, dill knows an installed module
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.name.partition("-")[0] not in without:
                (links / entry.name).symlink_to(entry)
        environment = cls(folder / "venv")
        (environment.site / "base.pth").write_text(f"{ROOT}\n{links}")
        return environment

    def install_at(self, end, requirements):
        """Install the lowest or the highest releases that the requirements admit."""
        if end == "lowest":
            self.install(floors(requirements))
        else:
            self.python("-m", "pip", "install", "--no-compile", "--upgrade", *requirements)

    def python(self, *args, ranks=1, cwd=ROOT):
        env = {"PYTHONPATH": "", "FMPT_LONG": ""}
        return python(*args, ranks=ranks, env=env, cwd=cwd, executable=self.folder / "bin/python")

    def install(self, versions, *more):
        self.python("-m", "pip", "install", "--no-compile", *more, *(f"{name}=={to}" for name, to in versions.items()))
        for name, version in versions.items():
            (found,) = importlib.metadata.distributions(name=name, path=[str(self.site)])
            assert Version(Version(found.version).public) == Version(version)


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """fmpt, installed with the floor of each dependency and nothing else."""
    folder = tmp_path_factory.mktemp("floors")
    shutil.copytree(ROOT / "fmpt", folder / "project/fmpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "project")
    try:
        environment = Environment(folder / "venv")
        environment.install(CORE, folder / "project")
        yield environment
    finally:
        shutil.rmtree(folder)  # torch's CUDA build takes gigabytes


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_floors_run_the_readme_and_the_rest_of_the_core(ranks, lowest, tmp_path):
    check = "assert metrics.loss < 0.01 and not metrics.skipped\nprint(fmpt.__file__)\n"
    strict = "import warnings\nwarnings.simplefilter('error', RuntimeWarning)\n"
    (tmp_path / "train.py").write_text(strict + code(ROOT / "README.md")[0] + check)
    assert str(lowest.site) in lowest.python("train.py", ranks=ranks, cwd=tmp_path)
    assert (
        lowest.python(ROOT / "tests/versions/core.py", tmp_path, ranks=ranks, cwd=tmp_path).count("all used") == ranks
    )


@pytest.mark.long
def test_the_floors_of_the_extras(lowest, tmp_path):
    environment = Environment(tmp_path / "venv", lowest)
    environment.install(OF_EXTRAS, *FOR_PYTEST, f"numpy=={CORE['numpy']}", f"torch=={CORE['torch']}")
    tests = ["tests/integrations/test_lightning.py", "tests/transforms/test_quantize.py", "tests/versions/folders.py"]
    tests += ["tests/test_docs.py::test_page[fit]", "tests/test_examples.py::test_front_ends_on_two_ranks"]
    assert " passed" in environment.python("-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}", *tests)


@pytest.mark.long
@pytest.mark.parametrize("end", ["lowest", "highest"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_front_end_at_each_end_of_its_range(front_end, end, tmp_path):
    packages, patterns = FRONT_ENDS[front_end]
    environment = Environment.like_this_one(tmp_path, without=packages)
    environment.install_at(end, [str(RANGES[name]) for name in packages])
    tests = [path for pattern in patterns for path in (ROOT / "tests/integrations").glob(pattern)]
    assert " passed" in environment.python("-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}", *tests)


@pytest.mark.long
@pytest.mark.parametrize("end", ["lowest", "highest"])
def test_pytorch_lightning_alone(end, tmp_path):
    environment = Environment.like_this_one(tmp_path, without=["lightning", "lightning_fabric", "pytorch_lightning"])
    environment.install_at(end, [f"pytorch-lightning{RANGES['lightning'].specifier}"])
    assert "as stock" in environment.python(ROOT / "tests/versions/pytorch_lightning_alone.py", ranks=2, cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("release", "of_peft"), [("4.46.3", "0.22.0"), ("4.57.6", "0.18.0"), ("5.0.0", "0.18.1"), ("5.17.0", "0.22.0")]
)
def test_folders_under_other_releases_of_transformers(release, of_peft, lowest, tmp_path):
    environment = Environment(tmp_path / "venv", lowest)
    environment.install({"transformers": release, "peft": of_peft}, *FOR_PYTEST, f"torch=={CORE['torch']}")
    tests = "tests/versions/folders.py"
    assert " passed" in environment.python("-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}", tests)


@pytest.mark.parametrize(
    ("library", "version", "remedy"),
    [
        ("transformers", "4.45.2", "transformers>=4.46,<6"),
        ("transformers", "6.0.0.dev0", "transformers>=4.46,<6"),
        ("peft", "0.17.1", f"peft>={OF_EXTRAS['peft']},<1"),
    ],
)
def test_a_release_outside_the_range_draws_a_warning_at_the_start_and_trains(library, version, remedy, monkeypatch):
    model = peft.get_peft_model(models.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    monkeypatch.setattr(sys.modules[library], "__version__", version)
    step = fmpt.build_step(models.own_loss)
    with pytest.warns(UserWarning, match=f'may not work with {library} {version}.*pip install "{remedy}"'):
        state = step.init(model)
    assert step(state, models.text(1)[0])[1].grad_norm > 0


@pytest.mark.parametrize(
    ("front_end", "library", "version"),
    [
        ("transformers", "transformers", "4.57.6"),
        ("transformers", "accelerate", "1.11.0"),
        ("lightning", "lightning", "2.4.0"),
    ],
)
def test_a_front_end_refuses_an_older_library_and_names_its_floor(front_end, library, version, monkeypatch):
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == library else installed(name))
    with pytest.raises(ImportError, match=f'{library} {version}.*pip install "{library}>={OF_EXTRAS[library]},'):
        runpy.run_path(str(ROOT / "fmpt/integrations" / front_end / "__init__.py"))
