"""What a wheel holds. `make test-install` goes on to install one in a new environment and run it."""

import importlib.metadata
import pathlib
import zipfile

import pytest
from packaging.requirements import Requirement

import attnkit

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (path,) = builders.WheelBuilder(str(ROOT)).build(directory=tmp_path_factory.mktemp("dist"), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def distribution(wheel):
    return importlib.metadata.PathDistribution(zipfile.Path(wheel, f"attnkit-{attnkit.__version__}.dist-info/"))


def test_the_wheel_holds_the_whole_package_and_no_more(wheel):
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert "attnkit/py.typed" in packed


def test_the_wheel_is_pure_and_licensed(distribution):
    assert "Tag: py3-none-any" in distribution.read_text("WHEEL")
    assert "Apache License" in distribution.read_text("licenses/LICENSE")


def test_the_command_loads(distribution):
    assert callable(distribution.entry_points.select(group="console_scripts")["attnkit"].load())


@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_an_optional_library_comes_only_with_an_extra(distribution, library):
    markers = {line.partition(";")[2].strip() for line in distribution.requires if line.startswith(library)}
    assert markers == {f"extra == '{library}'", "extra == 'dev'"}


def test_installing_leaves_pytorchs_own_triton_alone(distribution):
    requirements = [Requirement(line) for line in distribution.requires if "triton" in line.lower()]
    for extra in ("", "transformers", "diffusers"):
        linux = {"extra": extra, "sys_platform": "linux"}
        assert not [x for x in requirements if x.marker is None or x.marker.evaluate(linux)]
