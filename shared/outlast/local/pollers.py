"""Lambda's event source mappings and the minute schedule, as threads."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from outlast.aws.clients import Clients
from outlast.local.lambda_events import sqs_event
from outlast.logs import log_error

Invoke = Callable[[dict[str, Any]], Mapping[str, Any] | None]

VISIBILITY_AFTER_FAILURE = 1


class Pollers:
    def __init__(self, clients: Clients) -> None:
        self._sqs = clients.sqs
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def repeat(self, work: Callable[[], object], pause: float = 0) -> None:
        def loop() -> None:
            while not self._stopping.wait(pause):
                try:
                    work()
                except Exception as error:
                    if not self._stopping.wait(1):
                        log_error("a poller failed", error)

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def poll(self, url: str, invoke: Invoke, concurrency: int, batch: int = 1) -> None:
        slots = threading.Semaphore(concurrency)

        def deliver(messages: list[Any]) -> None:
            try:
                response = invoke(sqs_event(message["Body"] for message in messages))
                for index, message in enumerate(() if self._stopping.is_set() else messages):
                    where = {"QueueUrl": url, "ReceiptHandle": message["ReceiptHandle"]}
                    if response is None or {"itemIdentifier": str(index)} in response["batchItemFailures"]:
                        self._sqs.change_message_visibility(**where, VisibilityTimeout=VISIBILITY_AFTER_FAILURE)
                    else:
                        self._sqs.delete_message(**where)
            except Exception as error:
                log_error("a delivery failed", error)
            finally:
                slots.release()

        def receive() -> None:
            with slots:  # so that a backlog gathers in the queue
                pass
            reply = self._sqs.receive_message(QueueUrl=url, WaitTimeSeconds=1, MaxNumberOfMessages=batch)
            if found := reply.get("Messages"):
                slots.acquire()
                threading.Thread(target=deliver, args=(found,), daemon=True).start()

        self.repeat(receive)

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        for thread in self._threads:
            thread.join(3)
