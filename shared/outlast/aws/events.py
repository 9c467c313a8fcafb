import json
from datetime import datetime

from outlast.aws.clients import Clients
from outlast.engine.workflow import Json

SOURCE = "outlast"


class EventRefused(Exception):
    """EventBridge answered 200, but did not take the entry."""


class EventBridgeBus:
    def __init__(self, clients: Clients, name: str) -> None:
        self._clients, self._name = clients, name

    def publish(self, type: str, at: datetime, detail: Json) -> None:
        [entry] = self._clients.events.put_events(
            Entries=[
                {
                    "EventBusName": self._name,
                    "Source": SOURCE,
                    "DetailType": type,
                    "Time": at,
                    "Detail": json.dumps(detail),
                }
            ]
        )["Entries"]
        if code := entry.get("ErrorCode"):
            raise EventRefused(code)
