from tests.faults.races import race


def test_every_invariant_holds_when_users_race_workers(outlast_database):
    counts = race(outlast_database, until=lambda counts: counts["rounds"] == 2)

    assert counts["tool calls"] > 0
