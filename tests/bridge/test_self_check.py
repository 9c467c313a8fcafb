"""On a minor of Pydantic AI that is not tested, Outlast checks itself: in `outlast dev`, in pytest and at deploy."""

import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from outlast.bridge.support import TESTED, TESTED_HARNESS, UnsupportedVersion, check_version
from outlast.local import emulator
from tests.bridge.later_minors import (
    claim_version,
    drops_a_name,
    environment_with,
    keeps_new_state,
    makes_up_an_id,
)
from tests.functions.lambdas import Lambdas
from tests.local.project import Project, error_line

ROOT = Path(__file__).parents[2]
PASSED = "not 2.99.0. A quick self-check against `agent.run` passed"
REFUSAL = (
    rf"Outlast does not work with Pydantic AI 2\.99\.0\. Require `pydantic-ai-slim=={TESTED[-1]}\.\*`.*The cause: "
)
MISMATCH = r"Mismatch: .*tag is 1 in steps, but 2 under `agent\.run`"
breaking = pytest.mark.parametrize(
    ("change", "cause"), [(keeps_new_state, MISMATCH), (drops_a_name, "ImportError: .*BatchModelRequests")]
)


@pytest.fixture
def untested(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(claim_version(tmp_path))


def test_the_self_check_passes_on_the_installed_minor(untested):
    assert PASSED in check_version()


def test_it_passes_although_each_run_has_ids_of_its_own(untested, monkeypatch):
    makes_up_an_id(monkeypatch.setattr)

    assert PASSED in check_version()


def test_it_fails_on_state_that_is_not_carried(untested, monkeypatch):
    keeps_new_state(monkeypatch.setattr)

    with pytest.raises(UnsupportedVersion, match=REFUSAL + MISMATCH):
        check_version()


def test_a_tested_minor_is_not_checked(monkeypatch):
    keeps_new_state(monkeypatch.setattr)

    assert check_version() is None


def test_an_untested_harness_is_told(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(claim_version(tmp_path, "pydantic-ai-harness", "0.99.1"))

    assert re.search(r"pydantic-ai-harness .*, not 0\.99\.1\. Any state", check_version())


@pytest.mark.parametrize(("package", "tested"), [("slim", TESTED), ("harness", TESTED_HARNESS)])
def test_the_minors_that_are_called_tested_are_those_that_make_runs(package, tested):
    pinned = re.findall(rf"pydantic-ai-{package}==(\d+\.\d+)", (ROOT / "minors.mk").read_text())
    default = re.search(rf"pydantic-ai-{package}==(\d+\.\d+)", (ROOT / "constraints.txt").read_text())[1]

    assert set(pinned) == set(tested)
    assert default in tested


@pytest.mark.slow
@breaking
def test_dev_refuses_in_one_line_before_it_starts_anything(tmp_path, change, cause):
    done = Project(tmp_path).outlast("dev", "app:harness", "--port=0", **environment_with(change, tmp_path))

    assert re.match(f"Error: {REFUSAL}{cause}", error_line(done))
    assert not (tmp_path / ".outlast").exists()


@pytest.mark.slow
def test_dev_says_so_and_runs_if_the_check_passes(tmp_path):
    with Project(tmp_path).dev(**environment_with(makes_up_an_id, tmp_path)) as dev:
        assert dev.ended(dev.start("later", "aws_variables")).status == "completed"
        assert PASSED in dev.log.read_text()


def python(folder, change, *arguments):
    environment = os.environ | environment_with(change, folder)
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=90
    )


def users_tests(folder, change):
    (folder / "test_app.py").write_text(
        "import outlast\n"
        "def test_deployed(outlast_deploy): assert outlast_deploy(outlast.Harness()).client\n"
        "def test_other(): assert outlast.Client\n"
    )
    return python(folder, change, "-m", "pytest", "-p", "no:schemathesis").stdout


@pytest.mark.slow
@breaking
def test_the_plugin_fails_the_tests_that_deploy(tmp_path, change, cause):
    printed = users_tests(tmp_path, change)

    assert re.search(f"UnsupportedVersion: {REFUSAL}{cause}", printed)
    assert "ERROR test_app.py::test_deployed" in printed
    assert re.search(r"1 passed, (\d+ warnings?, )?1 error", printed)


@pytest.mark.slow
def test_the_plugin_warns_and_runs_them_if_the_check_passes(tmp_path):
    printed = users_tests(tmp_path, makes_up_an_id)

    assert PASSED in printed
    assert "2 passed" in printed


@pytest.mark.slow
def test_a_deploy_passes_with_a_note_or_fails_with_the_cause(untested, outlast_database, monkeypatch, caplog):
    with emulator.moto_server() as url, closing(Lambdas(url, outlast_database, monkeypatch)) as lambdas:
        assert lambdas.deploy_step(ActivityFunction="activity")["Status"] == "SUCCESS"
        assert PASSED in caplog.text

        keeps_new_state(monkeypatch.setattr)
        reply = lambdas.deploy_step(ActivityFunction="activity")

    assert reply["Status"] == "FAILED"
    assert re.search(REFUSAL + MISMATCH, reply["Reason"])


@pytest.mark.slow
@pytest.mark.parametrize("code", ["import outlast_functions.activity", "from outlast import Harness"])
def test_an_import_that_fails_names_the_version(tmp_path, code):
    last_line = python(tmp_path, drops_a_name, "-c", code).stderr.splitlines()[-1]

    assert re.search(f"UnsupportedVersion: {REFUSAL}ImportError", last_line)
