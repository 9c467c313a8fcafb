"""Each owner's data key. It is stored wrapped by a master key, so deleting its row leaves its payloads unreadable."""

import secrets
from collections import OrderedDict

from outlast.engine.database import Database, Row
from outlast.engine.ports import MasterKey
from outlast.engine.sql import SQL
from outlast.logs import log_error

WARM_KEYS = 1024
DEPLOYMENT = "deployment"  # owns the one key that belongs to no run
KEYED_LATE = "schedule"  # begins the id of a run whose starter cannot make keys; it gets one at first use


class Erased(LookupError):
    """The owner has no key, or has it no longer."""


class Keyring:
    def __init__(self, database: Database, master: MasterKey) -> None:
        self._database, self.master = database, master
        self._warm: OrderedDict[str, bytes] = OrderedDict()

    def create(self, owner: str) -> Row:
        """A new key, in use here at once. Returns the arguments of `insert_key`, to commit along with the owner."""
        return self._wrap(owner, self._keep(owner, secrets.token_bytes(32)))

    def of(self, owner: str) -> bytes:
        if key := self._warm.get(owner):
            return key
        row = self._database.one(SQL["find_key"], owner=owner)
        if row is None and owner.startswith((DEPLOYMENT, KEYED_LATE)):
            self._database.all(SQL["insert_late_key"], **self._wrap(owner, secrets.token_bytes(32)))
            row = self._database.one(SQL["find_key"], owner=owner)  # another process may have made it first
        if row is None:
            raise Erased(owner)
        return self._keep(owner, self.master.unwrap(owner, row["wrapped"]))

    def rewrap(self, limit: int) -> int:
        """Move some keys from earlier master keys to the present one, and count them. No payload is touched."""
        moved, master = 0, self.master
        for row in self._database.all(SQL["keys_to_rewrap"], master=master.id, limit=limit):
            try:
                wrapped = master.rewrap(row["owner"], row["wrapped"])
            except Exception as error:
                log_error("could not rewrap a data key", error, owner=row["owner"], master=row["master"])
                continue
            self._database.all(SQL["rewrap_key"], owner=row["owner"], wrapped=wrapped, master=master.id)
            moved += 1
        return moved

    def _wrap(self, owner: str, key: bytes) -> Row:
        return {"owner": owner, "wrapped": self.master.wrap(owner, key), "master": self.master.id}

    def _keep(self, owner: str, key: bytes) -> bytes:
        self._warm[owner] = key
        if len(self._warm) > WARM_KEYS:
            self._warm.popitem(last=False)
        return key
