"""A pytest plugin: `outlast_deploy(harness)` gives a whole deployment inside the test's process."""

import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

import pytest

from outlast.bridge.support import blaming_an_untested_version, check_version

if TYPE_CHECKING:  # pytest loads this module in every project that has Outlast, so it imports little
    from outlast.harness import Harness
    from outlast.local.in_process import Deployment


@pytest.fixture(scope="session")
def outlast_postgres() -> Iterator[str]:
    """The connection string of a Postgres in which tests may create databases. Override it to use your own."""
    from outlast.local.errors import require_local_extra
    from outlast.local.postgres import temporary_postgres

    require_local_extra()
    with temporary_postgres() as url:
        yield url


@pytest.fixture
def outlast_database(outlast_postgres: str) -> Iterator[str]:
    """The connection string of a new, empty database."""
    import psycopg
    from psycopg.conninfo import make_conninfo

    name = f"outlast_test_{secrets.token_hex(8)}"
    with psycopg.connect(outlast_postgres, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}".encode())
        yield make_conninfo(outlast_postgres, dbname=name)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)".encode())


@pytest.fixture(scope="session")
def _outlast_version_checked() -> None:
    if note := check_version():
        with suppress(Warning):  # if warnings are errors, the tests must still run
            warnings.warn(note, RuntimeWarning, stacklevel=1)


@pytest.fixture
def outlast_deploy(_outlast_version_checked: None, outlast_database: str) -> Iterator[Callable[..., "Deployment"]]:
    """Call it once with a harness, and any of the keywords of `Deployment`, such as `chain` or `webhook_url`."""
    with blaming_an_untested_version():
        from outlast.local.in_process import Deployment

    with ExitStack() as stack:

        def deploy(harness: "Harness", **options: Any) -> Deployment:
            return stack.enter_context(closing(Deployment(harness, outlast_database, **options)))

        yield deploy
