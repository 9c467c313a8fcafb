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

    def poll(self, url: str, invoke: Invoke, concurrency: int) -> None:
        slots = threading.Semaphore(concurrency)

        def deliver(body: str, receipt: str) -> None:
            try:
                response = invoke(sqs_event([body]))
                if self._stopping.is_set():
                    return
                if response is None or response["batchItemFailures"]:
                    self._sqs.change_message_visibility(
                        QueueUrl=url, ReceiptHandle=receipt, VisibilityTimeout=VISIBILITY_AFTER_FAILURE
                    )
                else:
                    self._sqs.delete_message(QueueUrl=url, ReceiptHandle=receipt)
            except Exception as error:
                log_error("a delivery failed", error)
            finally:
                slots.release()

        def receive() -> None:
            for message in self._sqs.receive_message(QueueUrl=url, WaitTimeSeconds=1).get("Messages", ()):
                slots.acquire()
                threading.Thread(target=deliver, args=(message["Body"], message["ReceiptHandle"]), daemon=True).start()

        self.repeat(receive)

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        for thread in self._threads:
            thread.join(3)
