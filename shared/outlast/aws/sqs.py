from collections.abc import Mapping, Sequence
from typing import Any

from outlast.aws.clients import Clients
from outlast.engine.ports import Message
from outlast.engine.workflow import Queue

MAX_BATCH = 10


class SendFailed(Exception):
    """SQS answered 200, but refused some entries of a batch."""


class SqsQueues:
    def __init__(self, clients: Clients, urls: Mapping[Queue, str]) -> None:
        self._clients = clients
        self._urls = urls

    def send(self, messages: Sequence[Message]) -> None:
        refused = 0
        for queue, url in self._urls.items():
            queued = [message for message in messages if message.queue == queue]
            for start in range(0, len(queued), MAX_BATCH):
                entries = [_entry(index, message) for index, message in enumerate(queued[start : start + MAX_BATCH])]
                reply = self._clients.sqs.send_message_batch(QueueUrl=url, Entries=entries)
                refused += len(reply.get("Failed", ()))
        if refused:
            raise SendFailed(f"SQS refused {refused} of {len(messages)} messages")


def _entry(index: int, message: Message) -> Any:
    # On a standard queue a group brings fairness, and no order or lock.
    group = {"MessageGroupId": message.tenant} if message.tenant else {}
    return {"Id": str(index), "MessageBody": message.body, "DelaySeconds": message.delay, **group}
