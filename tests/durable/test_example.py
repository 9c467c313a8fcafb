import asyncio
from datetime import timedelta

import httpx2

from examples import trip
from tests.durable.conftest import events


def test_the_trip_is_booked_once_through_crashes(outlast_deploy):
    deployment = outlast_deploy(trip.harness)
    client = deployment.client
    for _ in range(3):
        deployment.crash_next("enter")
    run = client.wait(client.start("trip", "Lisbon").run_id)
    assert deployment.now - run.created_at > timedelta(days=1)
    httpx2.Client(transport=deployment.transport).post(trip.mailbox[-1], json={"go": True})
    deployment.crash_next("enter")

    assert client.wait(run.run_id).output == ["Booked flights for Lisbon", "Booked hotels for Lisbon"]
    assert (len(trip.bookings), len(events(deployment, run, "child_started"))) == (2, 6)


def test_its_first_part_runs_under_plain_asyncio():
    assert [offer.euros for offer in asyncio.run(trip.find_offers("Lisbon"))] == [180, 420]
