"""A clock for tests. It replaces the one function from which the engine takes the time."""

from datetime import UTC, datetime

from outlast.engine.database import Database

_INSTALL = b"""
CREATE TABLE IF NOT EXISTS outlast.test_clock AS SELECT statement_timestamp() AS now;
CREATE OR REPLACE FUNCTION outlast.now() RETURNS timestamptz LANGUAGE sql STABLE
AS 'SELECT now FROM outlast.test_clock'
"""


class StoppedClock:
    """Time stands still until it is set."""

    def __init__(self, database: Database) -> None:
        self._database = database
        database.all(_INSTALL)
        self.set(datetime.now(UTC))

    def set(self, now: datetime) -> None:
        self._database.all(b"UPDATE outlast.test_clock SET now = %(now)s", now=now)
        self.now = now
