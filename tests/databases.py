"""Databases for tests. Making one and warming its connections costs more than most tests do, so one is reused."""

import secrets
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from unittest.mock import patch

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus

from outlast.engine.database import Database
from outlast.engine.migrate import migrate
from outlast.local.clock import StoppedClock

WRITTEN = """
SELECT oid::regclass::text, pg_relation_size(oid) FROM pg_class
WHERE relnamespace = 'outlast'::regnamespace AND relkind = 'r' AND pg_relation_size(oid) > 0
"""
REWIND = "SELECT setval(seqrelid, seqstart, false) FROM pg_sequence"
# DDL writes catalog rows, each with a new `xmin`. Every deployment defines `now` again, so that goes by its text.
CATALOG = """
SELECT md5(string_agg(version, ',' ORDER BY version)) FROM (
    SELECT CASE proname WHEN 'now' THEN prosrc ELSE xmin::text END FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid >= 16384
    UNION ALL SELECT xmin::text FROM pg_class WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_constraint WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_namespace
    UNION ALL SELECT xmin::text FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_trigger
    UNION ALL SELECT xmin::text FROM pg_db_role_setting
    WHERE setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
) AS catalog (version)
"""
END_STRAYS = """
SELECT state, pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> ALL(%s)
"""
MAX_TABLE_BYTES = 2**20  # beyond this its indexes stay large when emptied, which would change the plans


@contextmanager
def new_database(server):
    name = f"test_{secrets.token_hex(8)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} STRATEGY FILE_COPY")
        yield make_conninfo(server, dbname=name)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Pool:
    """Keeps the engine's closed connections open, with what Postgres has cached for them.

    The engine leaves no state in a session, since it must work behind RDS Proxy.
    """

    def __init__(self, database):
        self.url = None  # the running test's
        self._database, self._idle = database, []

    def connect(self, url="", **options):
        if self._database not in url:
            return psycopg.Connection.connect(url, **options)
        if url != self.url:
            raise psycopg.OperationalError("the test that had this database has ended")
        if options.get("prepare_threshold", 0) is not None:  # a test's own, which may hold any state
            return psycopg.Connection.connect(url, **options)
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = psycopg.Connection.connect(url, **options)
                connection.close = partial(self._keep, connection)
                return connection
            with suppress(psycopg.OperationalError):  # a test may have ended its backend
                connection.execute("")
                return connection

    def pids(self):
        return [connection.info.backend_pid for connection in self._idle]

    def close(self):
        for connection in self._idle:
            psycopg.Connection.close(connection)

    def _keep(self, connection):
        if self.url and connection.info.transaction_status == TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            psycopg.Connection.close(connection)


class ReusedDatabase:
    """A migrated database that each test finds empty. It is replaced when a test leaves more than rows behind."""

    def __init__(self, server):
        self._server, self._open = server, None

    @contextmanager
    def lend(self):
        if not self._open:
            self._create()
        assert not self._pool.url, "it is already lent"
        url = make_conninfo(self._url, application_name=secrets.token_hex(8))
        self._pool.url = url
        try:
            yield url
        finally:
            self._pool.url, is_empty = None, False
            with suppress(psycopg.Error):  # the test renamed a table, or ended our connection too
                is_empty = self._empty()
            if not is_empty:
                self.close()

    def close(self):
        if self._open:
            self._open.close()
            self._open = None

    def _create(self):
        with ExitStack() as stack:
            self._url = stack.enter_context(new_database(self._server))
            with closing(Database(lambda: self._url)) as database:
                migrate(database)
                StoppedClock(database)
            self._admin = stack.enter_context(closing(psycopg.connect(self._url, autocommit=True)))
            self._admin.execute("ALTER SYSTEM SET autovacuum = off")  # its statistics would outlast a test
            self._admin.execute("SELECT pg_reload_conf()")
            self._admin.execute("SET session_replication_role = replica")  # no trigger or foreign key on emptying
            self._admin.execute("VACUUM")  # so that the first test gets the plans that later ones do
            self._seeded = dict(self._admin.execute(WRITTEN))
            self._as_migrated = self._fingerprint()
            self._pool = stack.enter_context(closing(Pool(self._admin.info.dbname)))
            stack.enter_context(patch.object(psycopg, "connect", self._pool.connect))
            self._open = stack.pop_all()

    def _fingerprint(self):
        """The schema, and the rows that migrations wrote."""
        seeded = [f"TABLE {table}" for table in self._seeded if table != "outlast.test_clock"]
        return [self._admin.execute(query).fetchall() for query in (CATALOG, *seeded)]

    def _empty(self):
        execute = self._admin.execute
        strays = execute(END_STRAYS, [[self._admin.info.backend_pid, *self._pool.pids()]]).fetchall()
        if any(state != "idle" for state, _ in strays) or self._fingerprint() != self._as_migrated:
            return False
        written = {table: size for table, size in execute(WRITTEN) if table not in self._seeded}
        if max(written.values(), default=0) > MAX_TABLE_BYTES:
            return False
        execute("".join(f"DELETE FROM {table};" for table in written) + REWIND)
        if written:
            execute(f"VACUUM {', '.join(written)}")  # or where a new row lands would depend on earlier tests
        return True
