import pytest

from tests.console import shop


@pytest.fixture
def deployment(outlast_deploy):
    return outlast_deploy(shop.build())
