import gc
import os
import secrets

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CDK_DISABLE_CLI_TELEMETRY="true",
    CDK_DISABLE_VERSION_CHECK="true",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
for name in [name for name in os.environ if name.startswith("OUTLAST_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def migrated(outlast_postgres):
    """The name of a database that has the schema, since copying one is quicker than migrating."""
    import psycopg

    from outlast.engine.database import Database
    from outlast.engine.migrate import migrate

    with psycopg.connect(outlast_postgres, autocommit=True) as connection:
        connection.execute("CREATE DATABASE migrated")
    migrate(database := Database(lambda: psycopg.conninfo.make_conninfo(outlast_postgres, dbname="migrated")))
    database.close()
    return "migrated"


@pytest.fixture
def outlast_database(request, outlast_postgres):
    import psycopg

    template = request.getfixturevalue("migrated") if "outlast_deploy" in request.fixturenames else "template1"
    name = f"test_{secrets.token_hex(8)}"
    with psycopg.connect(outlast_postgres, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        yield psycopg.conninfo.make_conninfo(outlast_postgres, dbname=name)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def deploy(outlast_deploy):
    """`deploy(agent, **profile)`: a deployment of that one agent. `settings` go to the harness."""
    from outlast import Harness

    def deploy(agent, *, settings=None, options=None, **profile):
        harness = Harness(**settings or {})
        harness.add(agent, **profile)
        return outlast_deploy(harness, **options or {})

    return deploy


@pytest.fixture
def sql(outlast_database):
    """Runs a statement on the deployment's database, and returns its rows."""
    import psycopg

    with psycopg.connect(outlast_database, autocommit=True) as connection:

        def sql(statement, *params):
            cursor = connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description else []

        yield sql


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests import


def pytest_xdist_auto_num_workers():
    return os.cpu_count() + 1  # a worker often waits for a process or a lease
