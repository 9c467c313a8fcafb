import secrets

import pytest

from tests.local.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="package")
def dev(tmp_path_factory):
    """One `outlast dev` for the tests that leave it running."""
    with Project(tmp_path_factory.mktemp("project")).dev(OUTLAST_API_KEY="the-key-that-the-user-chose") as dev:
        yield dev


@pytest.fixture
def tag():
    return "t" + secrets.token_hex(4)
