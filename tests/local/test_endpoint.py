"""`outlast dev --endpoint-url`, on moto, or on the LocalStack that `make localstack` starts."""

import json
import os
import secrets
import socket

import pytest

from outlast.aws.clients import Clients
from outlast.local import resources
from outlast.local.emulator import moto_server
from outlast.local.errors import LocalError
from tests.local.project import error_line


@pytest.fixture
def moto():
    with moto_server() as url:
        yield url


@pytest.fixture
def endpoint(moto):
    return os.environ.get("TEST_LOCALSTACK_URL", moto)


@pytest.mark.slow
def test_a_run_with_a_large_input_carries_on_across_a_restart(project, endpoint):
    large = secrets.token_urlsafe(70_000)
    with project.dev(f"--endpoint-url={endpoint}") as first:
        run = first.settled(first.client.start("support", f"large refund {large}"))
    with project.dev(f"--endpoint-url={endpoint}") as second:
        second.client.approve(run.run_id, run.approvals[0].signal)
        assert second.ended(run).output == "refunded: broken"
        assert large in json.dumps(second.client.messages(run.run_id))
    assert project.calls("large") == ["ask", "refund", "answer"]

    clients, name = Clients(endpoint), (project.folder / ".outlast/bucket").read_text()
    payload = clients.s3.list_objects_v2(Bucket=name)["Contents"][0]["Key"]
    assert clients.s3.head_object(Bucket=name, Key=payload)["SSEKMSKeyId"].startswith("arn:aws:kms:")
    assert len(clients.sqs.list_queues(QueueNamePrefix=name)["QueueUrls"]) == 3
    assert not (project.folder / ".outlast/payloads").exists()


def test_data_is_refused_where_its_payloads_would_be_missing(tmp_path, endpoint, moto):
    (tmp_path / "bucket").write_text("outlast-forgotten")
    with pytest.raises(LocalError, match="Give its --endpoint-url"):
        resources.built_in(Clients(moto), tmp_path)
    with pytest.raises(LocalError, match=r"outlast-forgotten, which .* does not have"):
        resources.at_endpoint(endpoint, Clients(moto), tmp_path)

    (tmp_path / "bucket").unlink()
    (tmp_path / "payloads").mkdir()
    with pytest.raises(LocalError, match="Drop --endpoint-url"):
        resources.at_endpoint(endpoint, Clients(moto), tmp_path)


@pytest.mark.slow
def test_an_unreachable_endpoint_is_one_error_line(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = project.outlast("dev", "app:harness", "--port=0", f"--endpoint-url={url}")
    assert f"Cannot use SQS, S3 and KMS at {url}" in error_line(done)
    assert not (project.folder / ".outlast/bucket").exists()
