from tests.faults.races import CHECKS, race


def test_every_invariant_holds_when_users_race_workers(outlast_database):
    """It goes on until each check has stopped a step, so without one it goes on until a tool gets through."""

    def unused(counts):
        return [check for check in CHECKS if not counts[check]]

    # Retention has nothing to delete before the second round.
    counts = race(outlast_database, lambda counts: counts["rounds"] >= (40 if unused(counts) else 2))

    assert not unused(counts)
