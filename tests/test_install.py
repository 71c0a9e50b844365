"""Installed away from the checkout, with only its declared dependencies: no torch and no Triton."""

import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.samples import CASE_OPTIONS, RACY, ROOT


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **{"check": True, **options})


def link_requirements(requirements, site):
    """Stands in for downloading them."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            package = distribution(requirement.name)
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(package.locate_file(name))
            link_requirements(package.requires or [], site)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_check_works_from_an_install(clone, tmp_path, origin):
    source = f"git+{clone.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    link_requirements(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], site)

    # -S hides this environment's own packages.
    command = [
        sys.executable,
        "-S",
        site / "bin" / "unrace",
        "check",
        RACY,
        *CASE_OPTIONS,
        "-o",
        "report.html",
    ]
    done = run(*command, cwd=tmp_path, env={"PYTHONPATH": str(site)}, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "kernels.py:77" in done.stdout and "kernels.py:80" in (tmp_path / "report.html").read_text()
