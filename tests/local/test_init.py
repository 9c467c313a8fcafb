"""`outlast init`, and the project that it writes."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from outlast.scaffold import requirement, stack_name
from tests.local.project import PATIENCE, error_line

CHECKOUT = Path(__file__).parents[2]


def run(command, folder, **variables):
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_new_project_passes_its_test_and_synthesizes(tmp_path):
    folder = tmp_path / "My Support_Agent"
    run(["outlast", "init", folder], tmp_path)
    assert ".outlast/" in (folder / ".gitignore").read_text()
    assert "outlast[bedrock,local,cdk] @ file://" in (folder / "requirements.txt").read_text()

    assert "1 passed" in run(["pytest"], folder)

    command = json.loads((folder / "cdk.json").read_text())["app"].split()
    run(command, folder, CDK_CONTEXT_JSON='{"aws:cdk:bundling-stacks": []}', CDK_OUTDIR=str(tmp_path / "out"))
    assert '"OUTLAST_APP": "app:harness"' in (tmp_path / "out/My-Support-Agent.template.json").read_text()


@pytest.mark.parametrize("name", ["requirements.txt", "tests"])
def test_it_writes_nothing_if_a_file_is_in_the_way(project, name):
    mine = project.folder / "new" / name
    mine.parent.mkdir()
    mine.write_text("mine")
    assert f"would overwrite new/{name}." in error_line(project.outlast("init", "new"))
    assert {path: path.read_text() for path in mine.parent.iterdir()} == {mine: "mine"}


def test_the_wheel_holds_every_template(tmp_path):
    [wheel] = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    templates = {str(path.relative_to(CHECKOUT / "shared")) for path in (CHECKOUT / "shared").rglob("*.tmpl")}
    with zipfile.ZipFile(wheel) as archive:
        assert templates and templates <= set(archive.namelist())


@pytest.mark.parametrize(
    ("folder", "name"), [("2nd try", "Outlast-2nd-try"), ("代理", "Outlast"), (".a.b", "a-b"), ("x" * 200, "x" * 128)]
)
def test_any_folder_gives_a_valid_stack_name(folder, name):
    assert stack_name(folder) == name


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "https://token@example.com/o.git", **GIT}, " @ git+https://example.com/o.git@abc"),
        ({"url": "ssh://git:secret@example.com:22/o", **GIT}, " @ git+ssh://git@example.com:22/o@abc"),
        ({"url": "file:///o", "subdirectory": "lib", **GIT}, " @ git+file:///o@abc#subdirectory=lib"),
        ({"url": "https://me:secret@example.com/o.whl?token=secret"}, " @ https://example.com/o.whl"),
        ({"url": "file:///my%20checkout", "dir_info": {"editable": True}}, " @ file:///my%20checkout"),
        (None, "==1.2"),
    ],
)
def test_outlast_is_required_as_it_was_installed_without_credentials(tmp_path, origin, expected):
    (tmp_path / "METADATA").write_text("Version: 1.2")
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    assert requirement(PathDistribution(tmp_path)) == f"outlast[bedrock,local,cdk]{expected}"
