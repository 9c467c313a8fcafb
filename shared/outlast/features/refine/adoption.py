"""What becomes of a refine job's choice: it goes live by itself, waits for an operator, or is dropped."""

import secrets
from collections.abc import Callable

from outlast.engine import waits
from outlast.engine.database import Session
from outlast.engine.sql import SQL as ENGINE_SQL
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import ADOPTION
from outlast.features.jobs.planning import Job, ended, failed
from outlast.features.kinds import versions
from outlast.features.kinds.overlay import Overlay, Refused
from outlast.features.kinds.policies import SQL, RefinePolicy, Unreadable
from outlast.harness import manifest_of


def conclude(job: Job, report: Callable[[str], Json]) -> Outcome:
    def end(status: str, version: int | None = None) -> Outcome:
        return ended(report(status) | {"version": versions.name_of(version)}, status)

    by = None
    if wait := waits.find(job.engine, job.run.id, ADOPTION):
        answer = job.engine.codec.decode(job.run.id, wait.answer) if wait.answer else {}
        if answer.get("decision") not in ("approve", "edit"):
            return end("rejected" if answer else "timed_out")
        job.progress["base"], by = answer.get("arguments", job.progress["base"]), f"refine:{job.run.id}"
    chosen = Overlay.read(job.progress["base"])
    if not (by or chosen.changes_from(Overlay.read(job.task["base"]))):
        return end("unchanged")
    if job.task["dry_run"]:
        return end("chosen")
    try:
        versions.check(job.engine, manifest_of(job.worker.harness), job.run.kind, chosen)  # a narrowing binds it
        stored = versions.as_stored(job.engine, chosen)
        status, version, held_for = job.engine.database.transaction(
            lambda session: _adopt(job, session, chosen, stored, by)
        )
    except (Refused, Unreadable) as error:
        return failed("invalid_overlay", f"The chosen overlay can no longer be used: {error}.")
    if status != "awaiting_approval":
        return end(status, version)
    data = {"timeout": RefinePolicy.read(job.task["policy"]).approval_seconds, "held_for": held_for}
    question = {"tool": "adopt_overlay", "arguments": chosen.parts, "token": secrets.token_urlsafe(32)}
    return Outcome(
        "adoption_requested", data | {"version": versions.name_of(version)}, question | {"progress": job.progress}
    )


def _adopt(
    job: Job, session: Session, chosen: Overlay, stored: Json, approved_by: str | None
) -> tuple[str, int | None, str | None]:
    """It is safe to repeat. The kind's lock makes concurrent jobs count the day's adoptions one at a time."""
    kind, task = job.run.kind, job.claim.task
    if not session.one(ENGINE_SQL["hold_task"], run_id=task.run_id, name=task.name, attempt=task.attempt):
        return "superseded", None, None  # it was cancelled or replaced, so this will not be recorded
    [locked] = session.all(SQL["lock_kind"], kind=kind)
    auto, held = f"auto:{job.run.id}", f"refine:{job.run.id}"
    found = session.one(SQL["find_overlay"], kind=kind, authors=[auto, held], digest=stored["digest"])
    status = "adopted" if approved_by else "auto_adopted"
    if found and found["adopted"]:
        return status, found["version"], None
    if locked["moves"] != job.task["moves"]:
        return "superseded", (found and found["version"]) or None, None
    held_for = None if approved_by else found["held_for"] if found else _why_not_by_itself(job, session, chosen)
    version = versions.store(session, kind, stored, held if approved_by or held_for else auto, held_for)["version"]
    if held_for:
        return "awaiting_approval", version, held_for
    session.all(SQL["mark_adopted"], kind=kind, version=version)
    versions.move(session, locked, version, approved_by or auto, "profile_activated")
    return status, version, None


def _why_not_by_itself(job: Job, session: Session, chosen: Overlay) -> str | None:
    """Under the policy as it was when the job began, and as it is now."""
    policies = [RefinePolicy.read(job.task["policy"]), RefinePolicy.of_kind(session, job.run.kind)[0]]
    changed = chosen.changes_from(Overlay.read(job.task["base"])).keys()
    if any(changed - {*policy.auto_adopt.parts} for policy in policies):
        return "parts_not_allowed"
    today = session.all(SQL["adopted_today"], kind=job.run.kind)[0]["count"]
    return "daily_cap_reached" if any(today >= policy.adoptions_a_day for policy in policies) else None
