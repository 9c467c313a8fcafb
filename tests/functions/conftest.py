import os
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.local import emulator
from tests.functions.lambdas import Lambdas
from tests.functions.templates import Template


@pytest.fixture(scope="session")
def moto_url():
    with emulator.moto_server() as url:
        yield url


@pytest.fixture(scope="session")
def synthesized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # for node
    subprocess.run([sys.executable, Path(__file__).with_name("stacks.py"), folder], env=os.environ | path, check=True)
    return folder


@pytest.fixture(scope="session")
def template(synthesized):
    return lambda name="default": Template(synthesized / name / "Stack.template.json")


@pytest.fixture
def lambdas(moto_url, outlast_database, monkeypatch, template):
    """No emulator enforces IAM, so every call that a handler made in the test is checked against its role."""
    lambdas = Lambdas(moto_url, outlast_database, monkeypatch)
    yield lambdas
    lambdas.close()
    assert [call for call in lambdas.calls if not template().allows(*call)] == []
