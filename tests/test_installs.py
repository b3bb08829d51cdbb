"""What users install, in fresh environments outside the checkout. It needs uv and a package index."""

import json
import shutil
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from scripts import framework
from tests.servers import require_program
from tests.test_builds import ROOT, SETTINGS, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CLASSIFIERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
OLDEST, *_, NEWEST = (each.split()[-1] for each in CLASSIFIERS if "Python :: 3." in each)
MOST_PACKAGES = 110
STRAY = "chats.jsonl"


@pytest.fixture(scope="module", autouse=True)
def away_from_the_checkout():
    require_program("uv")
    with pytest.MonkeyPatch.context() as patch:
        for variable in (
            "PYTHONPATH",
            "PYTHONDONTWRITEBYTECODE",
            "FRAMEWORK",
            "JAX_NUM_CPU_DEVICES",
            "XLA_FLAGS",
        ):
            patch.delenv(variable, raising=False)
        yield


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository's one commit, beside a user's file that is not for publishing."""
    folder = tmp_path_factory.mktemp("clone")
    for name in listed(ROOT, "--cached", "--others", "--exclude-standard"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add --all", "-c user.name=test -c user.email=test@localhost commit -m Test"):
        call("git", *command.split(), cwd=folder)
    (folder / STRAY).write_text("{}")
    return folder


def listed(repository, *options):
    return set(call("git", "ls-files", *options, cwd=repository).stdout.splitlines())


def built(kind, pattern, clone):
    dist = clone.with_name("dist")
    call("uv", "build", f"--{kind}", f"--python={OLDEST}", f"--out-dir={dist}", clone)
    (file,) = dist.glob(pattern)
    return file


@pytest.fixture(scope="module")
def wheel(clone):
    return built("wheel", "*.whl", clone)


@pytest.fixture(scope="module")
def archive(clone):
    return built("sdist", "*.tar.gz", clone)


@pytest.fixture(scope="module")
def git(clone):
    return f"git+{clone.as_uri()}"


def test_the_wheel_holds_the_package_its_libraries_and_its_licences_and_no_more(clone, wheel):
    with zipfile.ZipFile(wheel) as opened:
        files = {name for name in opened.namelist() if not name.endswith("/")}
    about = {name for name in files if ".dist-info/" in name}
    package = {name.removeprefix("src/") for name in listed(clone, "src")}
    assert files - about == package | {"headway/native/libheadway.so", "headway/native/libheadway_xla.so"}
    assert "headway/py.typed" in files
    assert sum(name.endswith("/LICENSE") for name in about) == 2
    assert "-py3-none-" in wheel.name


def test_the_archive_holds_the_repository_and_nothing_that_lies_beside_it(clone, archive):
    with tarfile.open(archive) as opened:
        files = {member.name.partition("/")[2] for member in opened if member.isfile()}
    assert files == {name for name in listed(clone) if not name.startswith(".")} | {"PKG-INFO"}


# uv compiles the archive and the commit once each, so the first Python to meet them is the one that builds.
@pytest.mark.parametrize(
    ("origin", "python"),
    [
        ("wheel", OLDEST),
        ("wheel", NEWEST),
        ("archive", NEWEST),
        ("archive", OLDEST),
        ("git", OLDEST),
        ("git", NEWEST),
    ],
)
def test_a_fresh_install_fine_tunes_on_the_native_kernels(request, tmp_path, origin, python):
    """The oldest Python gets the lower bound of every dependency, and the newest their newest releases."""
    # One path for each Python keeps its bytecode valid, and writing that is most of a first run's time.
    environment, bytecode = tmp_path.parent / f"python{python}", str(tmp_path.parent / "bytecode")
    call("uv", "venv", "--clear", f"--python={python}", environment, cwd=tmp_path)
    needs = [Requirement(each) for each in framework.dynamic_metadata(SETTINGS, {})["dependencies"]]
    bounds = [f"{need.name}=={min(Version(it.version) for it in need.specifier)}" for need in needs]
    wanted = [request.getfixturevalue(origin), *(bounds if python == OLDEST else [])]
    call("uv", "pip", "install", f"--python={environment}", *wanted, cwd=tmp_path)

    listing = call("uv", "pip", "list", f"--python={environment}", "--format=json", cwd=tmp_path).stdout
    installed = {each["name"]: each["version"] for each in json.loads(listing)}
    print(f"From the {origin}: Python {python}, JAX {installed['jax']}, {len(installed)} packages.")
    assert len(installed) <= MOST_PACKAGES
    assert not [name for name in installed if name.startswith(("tensorflow", "tf-", "torch"))]

    (tmp_path / "tests").mkdir()
    for name in ("smoke.py", "tiny.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path / "tests")
    smoke = environment / "bin/python", "-m", "tests.smoke"
    print(call(*smoke, cwd=tmp_path, PYTHONPYCACHEPREFIX=bytecode).stdout)
