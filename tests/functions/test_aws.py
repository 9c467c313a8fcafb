import random
import re
from datetime import timedelta

import pytest
from botocore.stub import Stubber

from outlast.aws.clients import Clients
from outlast.aws.scheduler import OneTimeSchedules
from outlast.aws.sqs import SendFailed, SqsQueues
from outlast.engine.ports import Message
from outlast.local.emulator import ScheduleClock

pytestmark = pytest.mark.xdist_group("functions")


def schedules(lambdas):
    scheduler, group = lambdas.clients.scheduler, lambdas.settings.schedule_group
    names = [summary["Name"] for summary in scheduler.list_schedules(GroupName=group)["Schedules"]]
    return [scheduler.get_schedule(GroupName=group, Name=name) for name in names]


@pytest.mark.slow
def test_an_hours_deadline_is_a_schedule_and_times_out_when_the_clock_is_advanced(lambdas):
    run = lambdas.client.start("support", "hi")
    lambdas.drain()
    [schedule] = schedules(lambdas)

    assert schedule["ScheduleExpression"] == f"at({lambdas.clock.now + timedelta(minutes=55):%Y-%m-%dT%H:%M:%S})"
    assert (schedule["ActionAfterCompletion"], schedule["ScheduleExpressionTimezone"]) == ("DELETE", "UTC")
    assert schedule["Target"]["Arn"] == lambdas.settings.queue_arns["workflow"]
    assert re.fullmatch(r"[0-9A-Za-z_-]{1,64}", schedule["Name"])  # AWS's limit, which moto does not enforce
    settings = lambdas.settings
    again = OneTimeSchedules(lambdas.clients, settings.schedule_group, settings.scheduler_role_arn, settings.queue_arns)
    again.create(schedule["Name"], lambdas.clock.now, Message("workflow", "{}"))
    assert schedules(lambdas)[0]["Target"] == schedule["Target"]

    lambdas.clock.set(lambdas.clock.now + timedelta(hours=1))
    ScheduleClock(lambdas.clients, lambdas.settings).fire_due(lambdas.clock.now)
    lambdas.drain()
    assert (lambdas.client.get(run.run_id).status, lambdas.shop.ran, schedules(lambdas)) == ("completed", [], [])
    assert "no approval came" in lambdas.shop.results[0].content


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "delayed", "scheduled"), [(900, "1", 0), (901, "0", 1)])
def test_no_queue_delay_is_over_fifteen_minutes(lambdas, seconds, delayed, scheduled):
    lambdas.client.start("support", "hi", approval_timeout=seconds)
    lambdas.drain()
    name = "ApproximateNumberOfMessagesDelayed"
    queue = lambdas.clients.sqs.get_queue_attributes(
        QueueUrl=lambdas.settings.queue_urls["workflow"], AttributeNames=[name]
    )

    assert (queue["Attributes"][name], len(schedules(lambdas))) == (delayed, scheduled)


@pytest.mark.slow
def test_a_megabyte_of_input_goes_through_s3_and_comes_back_whole(lambdas, sql):
    text = random.Random(0).randbytes(512 * 1024).hex()
    run = lambdas.client.start("support", text)
    lambdas.drain()

    assert lambdas.shop.requests[0][0].parts[0].content == text
    assert lambdas.client.messages(run.run_id)[0]["parts"][0]["content"] == text
    objects = lambdas.clients.s3.list_objects_v2(Bucket=lambdas.settings.payload_bucket)["Contents"]
    assert {item["Key"].partition("/")[0] for item in objects} == {run.run_id}
    assert sql("SELECT max(length(payload)) < 1000 FROM outlast.events") == [(True,)]


@pytest.mark.slow
def test_a_missing_object_fails_the_run_and_says_so(lambdas):
    run = lambdas.client.start("support", random.Random(0).randbytes(100_000).hex())
    s3, bucket = lambdas.clients.s3, lambdas.settings.payload_bucket
    s3.delete_object(Bucket=bucket, Key=s3.list_objects_v2(Bucket=bucket)["Contents"][0]["Key"])
    lambdas.drain()

    assert "is missing" in lambdas.client.get(run.run_id).failure.message


def test_messages_go_ten_at_a_time_and_a_refused_entry_is_noticed(moto_url):
    clients, sizes = Clients(moto_url), []
    clients.sqs.meta.events.register("provide-client-params", lambda params, **_: sizes.append(len(params["Entries"])))
    with Stubber(clients.sqs) as stubber:
        refused = [{"Id": "0", "SenderFault": False, "Code": "InternalError"}]
        for failed in (refused, [], []):
            stubber.add_response("send_message_batch", {"Successful": [], "Failed": failed})
        with pytest.raises(SendFailed, match="1 of 23"):
            SqsQueues(clients, {"tool": moto_url}).send([Message("tool", "{}")] * 23)

    assert sizes == [10, 10, 3]
