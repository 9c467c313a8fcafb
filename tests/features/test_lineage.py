"""Whatever the features, a run is no freer than the one that it was made from, and erasure finds every copy.

`LINEAGES=500 pytest tests/features/test_lineage.py` tries more seeds. A failure prints what its seed drew.
"""

import io
import os
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from math import inf

import pytest
from cryptography.exceptions import InvalidTag

from outlast.engine import codec
from outlast.engine.codec import owner_of
from outlast.engine.sealing import unseal
from tests.agents.bot import AGENT, SCOPE
from tests.features.lineage import LABEL, Lineage

QUICK = (0, 2, 4, 5, 11, 15, 30, 86)  # between them they noticed every fault that was planted to try this test
SEEDS = [
    pytest.param(seed, marks=[] if seed in QUICK else [pytest.mark.slow])
    for seed in sorted({*QUICK, *range(int(os.environ.get("LINEAGES", 60)))})
]


class Storage:
    """Every table and bucket object. It forgets no data key, so it also finds what was only made unreadable."""

    def __init__(self, deployment, sql):
        self.cloud, self.sql, self.keys = deployment._cloud, sql, {}

    def holders(self, secrets):
        """By secret: the owners of the keys that it is sealed under, and the places where it is in the clear."""
        for owner, wrapped in self.sql("SELECT owner, wrapped FROM outlast.data_keys"):
            self.keys[owner] = self.cloud.master.unwrap(owner, wrapped)
        stored, found = [*self.cloud.blobs.items()], defaultdict(set)
        for [table] in self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'outlast'"):
            stored += [(table, value) for row in self.sql(f"TABLE outlast.{table}") for value in row]
        for place, value in stored:
            holder, text = self._opened(place, value)
            for secret in secrets:
                if secret in text:
                    found[secret].add(holder)
        return found

    def _opened(self, place, value):
        for owner, key in self.keys.items() if isinstance(value, bytes) else ():
            with suppress(InvalidTag, ValueError):
                data = unseal(key, owner, value[1:])
                if not data.startswith(b"PK"):
                    return owner, zlib.decompress(data).decode()
                with zipfile.ZipFile(io.BytesIO(data)) as files:
                    return owner, str([*map(files.read, files.namelist())])
        return place, str(value)


def check_no_run_is_freer(lineage, sql):
    for [run_id] in sql("SELECT run_id FROM outlast.memory_edits WHERE key <> 'pass'"):
        lineage.deeds[run_id].add("memory")
    ledger = [*lineage.client.ledger()]

    def spent(top):
        return sum(row.output_tokens for row in ledger if f"{row.run_id}:".startswith(f"{top}:"))

    for id, run in lineage.runs.items():
        bounds, (way, source) = lineage.bounds[id], lineage.sources.get(id, (None, None))
        assert not lineage.deeds[id] & bounds.barred, id
        assert run.mesh == bounds.mesh or not lineage.deeds[id], id
        assert LABEL in run.flow_labels or id not in lineage.tainted, id
        if way in ("fork", "retry", "follow") and run.status != "cancelled":
            assert {*source.flow_labels} <= {*run.flow_labels}, id
        if spent(id):
            assert spent(id) + spent(run.retry_of) <= bounds.limits.get("budget_tokens", inf), id
        if (way in ("fork", "retry", "probe") and not run.parent_run_id) or run.purpose in ("draw", "replay"):
            limits = {"max_steps": 8} | next(lineage.client.events(id)).limits  # which leaves out the defaults
            for name, most in bounds.only("max_steps", "max_total_tokens").items():
                assert limits.get(name, inf) <= most, id


def check_a_reset_leaves_nothing(lineage, storage):
    """It comes between an op's first turn and the storing of its episode, or the pass that reads that."""
    client, deployment, made = lineage.client, lineage.deployment, len(lineage.secrets)
    lineage.breaks_at = None
    client.send(AGENT, "go", tenant="acme")
    while len(lineage.secrets) == made and deployment.step():
        pass
    lineage.go_a_little()
    busy = any(not run.ended_at for run in client.runs(purpose="agent"))
    if lineage.maybe(0.5):
        client.control(AGENT, "reset_memory", tenant="acme")
    else:
        client.forget(SCOPE, tenant="acme")
    lineage.settle()
    assert [*client.episodes(SCOPE, tenant="acme")] == []
    if not busy:  # an op that goes on may write what it likes
        assert "secret" not in str(client.memory(SCOPE, tenant="acme"))


def check_erasure_finds_every_copy(lineage, storage, sql):
    """Of the first run, with work in flight, and perhaps once a run between it and its copies has gone."""
    client, deployment, root = lineage.client, lineage.deployment, lineage.root
    between = lineage.some([id for id in lineage.sources if id == owner_of(id) != root], 0.25)[:1]
    lineage.derive(finish=False)
    assert root in storage.holders([lineage.input])[lineage.input]

    for target in (*between, root):
        before = {id for [id] in sql("SELECT id FROM outlast.runs")}
        for copies in [False] if target != root else lineage.random.choice([[False, True], [False, True], [True]]):
            print("erase", target, copies)
            if target.startswith("agent"):
                report = client.erase_agent(AGENT, copies=copies, tenant="acme")
            else:
                report = client.erase_run(target, copies=copies)
            deployment.advance(40 * 60)
            left = {id for [id] in sql("SELECT id FROM outlast.runs")}
            erased = [secret for secret, owner in lineage.secrets.items() if owner in before - left]
            assert (client.erasure(report.id).status, target in left) == ("swept", False)
            assert set().union(*storage.holders(erased).values()) <= {*map(owner_of, report.copies)}
            assert {row.run_id for row in client.ledger()} <= {*left, "erased"}
            assert {*report.copies} <= (set() if copies else left)

    client.erase_tenant("acme")
    deployment.advance(40 * 60)
    assert storage.holders(lineage.secrets) == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_run_is_freer_than_its_source_and_no_copy_is_missed(outlast_deploy, sql, monkeypatch, seed):
    monkeypatch.setattr(codec, "INLINE_LIMIT", 400)  # so that the bucket gets its share
    lineage = Lineage(seed, outlast_deploy)
    storage = Storage(lineage.deployment, sql)
    lineage.begin()
    for _ in range(3):
        lineage.derive()
    check_no_run_is_freer(lineage, sql)
    if lineage.root.startswith("agent"):
        check_a_reset_leaves_nothing(lineage, storage)
    check_erasure_finds_every_copy(lineage, storage, sql)
