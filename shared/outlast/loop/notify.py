"""The notify activity: post an open wait to the operator's webhook, signed by the Standard Webhooks scheme."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING

import httpx2
from standardwebhooks import Webhook as Signer

from outlast.engine import history, waits
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error
from outlast.loop.approvals import as_approval, link_path
from outlast.loop.audience import APPROVAL_REQUESTED

if TYPE_CHECKING:
    from outlast.loop.worker import WorkerContext

TIMEOUT_SECONDS = 15
MAX_RETRY_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Webhook:
    url: str
    secret: str = field(repr=False)
    events: Collection[str]

    def post(self, run_id: str, subject: str, type: str, at: datetime, data: Json) -> Json:
        """The reply's `status`, if any, and `retry_after`. Each attempt has the same `webhook-id` and body."""
        now, body = (
            datetime.now(UTC),
            json.dumps({"type": type, "timestamp": at.astimezone(UTC).isoformat(), "data": data}),
        )
        id = "msg_" + hashlib.sha256(f"{run_id} {subject}".encode()).hexdigest()[:32]
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Signer(self.secret).sign(id, now, body),
        }
        try:
            # Streamed, so that the reply's body is never read.
            with httpx2.stream("POST", self.url, content=body, headers=headers, timeout=TIMEOUT_SECONDS) as reply:
                asked = min(_seconds_asked(reply.headers.get("retry-after", ""), now), MAX_RETRY_AFTER_SECONDS)
                return {"status": reply.status_code} | ({"retry_after": asked} if asked > 0 else {})
        except httpx2.HTTPError as error:
            log_error("could not reach the webhook", error, run_id=run_id)
            return {"status": None}


def _seconds_asked(retry_after: str, now: datetime) -> float:
    try:
        return (
            float(retry_after)
            if retry_after.isdecimal()
            else (parsedate_to_datetime(retry_after) - now).total_seconds()
        )
    except (TypeError, ValueError):
        return 0


def notify(worker: "WorkerContext", claim: Claim) -> list[Outcome]:
    run, input, engine, webhook = claim.run, claim.task.input, worker.engine, worker.webhook
    if not (webhook and APPROVAL_REQUESTED in webhook.events):
        return []
    if not (wait := waits.find(engine, run.id, input["signal"])) or wait.closed_as:
        return []
    asked, question = history.event_at(engine, run.id, wait.request)
    data = as_approval(wait, question).model_dump(mode="json")
    data |= {"kind": run.kind, "tenant": run.tenant, "link": worker.api_url.rstrip("/") + link_path(wait, question)}
    reply = webhook.post(run.id, wait.signal, APPROVAL_REQUESTED, asked.at, data)
    return [Outcome("notification_sent" if was_taken(reply) else "notification_failed", input | reply)]


def was_taken(reply: Json) -> bool:
    return 200 <= (reply["status"] or 0) < 300
