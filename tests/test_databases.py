"""A test never meets what an earlier one did to the database that they share."""

import psycopg
import pytest

STATE = """
SELECT (SELECT count(*) FROM outlast.audit), (SELECT count(*) FROM outlast.migrations),
    nextval(pg_get_serial_sequence('outlast.runs', 'number')), to_regproc('outlast.reserve')::text,
    (SELECT count(*) FROM pg_trigger WHERE tgenabled = 'D'), pg_relation_size('outlast.manifest')
"""


@pytest.mark.parametrize(
    ("statement", "is_kept"),
    [
        ("INSERT INTO outlast.manifest (body) VALUES ('{}')", True),
        ("DELETE FROM outlast.migrations", False),
        ("ALTER TABLE outlast.audit RENAME TO away", False),
        ("ALTER TABLE outlast.ledger DISABLE TRIGGER ALL", False),
        ("ALTER FUNCTION outlast.reserve RENAME TO broken", False),
        ("BEGIN; LOCK outlast.audit", False),
    ],
)
def test_the_next_test_finds_it_as_migrated_and_the_last_one_is_shut_out(reused_database, statement, is_kept):
    with reused_database.lend() as first:
        left_open = psycopg.connect(first, autocommit=True)
        before, name = left_open.execute(STATE).fetchall(), left_open.info.dbname
        left_open.execute(statement)

    with reused_database.lend() as second, psycopg.connect(second, autocommit=True) as connection:
        assert (connection.execute(STATE).fetchall(), connection.info.dbname == name) == (before, is_kept)
        with pytest.raises(psycopg.OperationalError):
            left_open.execute(STATE)
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(first)
