import pytest

from tests.engine.toy import Toy


@pytest.fixture
def toy(outlast_database):
    toy = Toy(outlast_database)
    yield toy
    for engine in toy.engines:
        engine.database.close()
