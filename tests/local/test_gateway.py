from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from outlast.local.gateway import MAX_REQUEST_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dev")]


def test_long_polls_at_once_each_get_their_own_reply(dev, tag):
    runs = [dev.settled(dev.start(f"{tag}{n}", "refund")) for n in range(4)]
    seen = {run.run_id: list(dev.client.events(run.run_id))[-1].sequence for run in runs}

    def reason(run):
        while True:
            for event in dev.client.events(run.run_id, after=seen[run.run_id], wait=20):
                if event.type == "wait_answered":
                    return event.reason

    with ThreadPoolExecutor(8) as pool:
        reasons = pool.map(reason, runs * 2)
        for run in reversed(runs):
            dev.client.reject(run.run_id, run.approvals[0].signal, run.run_id)
        assert list(reasons) == [run.run_id for run in runs * 2]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_gets_413(dev, chunked):
    body = b" " * (2 * MAX_REQUEST_BYTES)
    reply = httpx2.post(f"{dev.url}/v1/runs", content=iter([body]) if chunked else body, timeout=60)
    assert (reply.status_code, reply.json()["code"]) == (413, "body_too_large")
