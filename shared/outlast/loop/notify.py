"""The notify activity: post an open wait to the operator's webhook, signed by the Standard Webhooks scheme."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime

import httpx2
from standardwebhooks import Webhook as Signer

from outlast.engine import waits
from outlast.engine.core import Engine
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error
from outlast.loop.approvals import as_approval, link_path

TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Webhook:
    url: str
    secret: str = field(repr=False)
    api_url: str  # where its links lead

    def post(self, run_id: str, subject: str, type: str, data: Json) -> int | None:
        """Returns the reply's status, if there was one. Every attempt for one subject has the same `webhook-id`."""
        now = datetime.now(UTC)
        body = json.dumps({"type": type, "timestamp": now.isoformat(), "data": data})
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
                return reply.status_code
        except httpx2.HTTPError as error:
            log_error("could not reach the webhook", error, run_id=run_id)
            return None


def notify(engine: Engine, webhook: Webhook | None, claim: Claim) -> list[Outcome]:
    run, input = claim.run, claim.task.input
    wait = waits.find(engine, run.id, input["signal"]) if webhook else None
    if not webhook or not wait or wait.closed_as:
        return []
    question = engine.codec.decode(wait.run_id, wait.question)
    data = as_approval(wait, question).model_dump(mode="json")
    data |= {"kind": run.kind, "tenant": run.tenant, "link": webhook.api_url.rstrip("/") + link_path(wait, question)}
    status = webhook.post(run.id, wait.signal, "approval.requested", data)
    return [Outcome("notification_sent" if was_taken(status) else "notification_failed", input | {"status": status})]


def was_taken(status: int | None) -> bool:
    return status is not None and 200 <= status < 300
