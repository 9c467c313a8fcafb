"""A run's first segment, as an evaluation needs it: what it began from, and what each turn and call did."""

import json
from dataclasses import dataclass, field, replace

from outlast.engine import history, runs
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.kinds import OverlayTask
from outlast.features.kinds.overlay import Overlay
from outlast.features.mesh import MeshFacts
from outlast.features.refine import RefineTask
from outlast.loop import passages
from outlast.loop.feature import facts_for, kept_for, task_for
from outlast.loop.limits import Limits
from outlast.loop.round import CallRecord, Round
from outlast.loop.state import OF_AN_AGENT, under_budgets_above
from outlast.loop.stored import RERUN, LoopFacts, LoopTask, facts_in
from outlast.loop.transcript import Transcript, reply_text

_DECISIONS = {"ready": "allow", "waiting": "ask", "finished": "deny"}


class Unusable(Exception):
    def __init__(self, code: str, run_id: str, why: str) -> None:
        super().__init__(f"The source {run_id} {why}.")
        self.code = code


def check_source(run: Run) -> None:
    if run.purpose not in OF_AN_AGENT:
        raise Unusable("not_an_agent_run", run.id, "is not an agent's run")
    if not run.ended_at:
        raise Unusable("source_in_flight", run.id, "has not ended")
    state = run.state or {}
    has_a_task = state.get("turns") or (run.status == "failed" and (state.get("prepared") or not run.parent))
    if LoopFacts.of(facts_in(state)).is_function:
        raise Unusable("source_unreplayable", run.id, "is a function's")
    if run.status == "cancelled" or run.stop == "interrupted" or not has_a_task:
        raise Unusable("source_unreplayable", run.id, "was cancelled or interrupted, or never tried a turn")
    if LoopFacts.of(facts_in(run.state)).retry_of:
        raise Unusable("source_unreplayable", run.id, "is a retry, which began midway")


@dataclass
class Call:
    tool: str
    arguments: object
    decision: str
    record: CallRecord
    round: Round
    replay: str | None = None  # in an evaluation: `replayed` or `stubbed`
    child: str | None = None  # the run that it delegated to, if that ran alone
    labels: list[str] = field(default_factory=list)  # that it brought
    result: Json | None = None  # even if it was then dropped for its size
    failure: Json | None = None  # if it failed the run
    tokens: int = 0  # that it spent, with its child's

    @property
    def parts(self) -> list[Json]:
        return self.round.parts_of(replace(self.record, result=self.result, repeats=0, redone=False), "ended")

    @property
    def has_outcome(self) -> bool:
        return bool(self.result or self.record.error) and self.parts[0]["outcome"] != "skipped"


@dataclass
class Turn:
    steers: list[object]  # that its request carried
    text: str
    calls: list[Call]
    was_cut_off: bool
    sent: list[list[object]]  # the name and arguments of every call, an output's too


@dataclass
class Recording:
    run: Run
    task: Json = field(default_factory=dict)
    kept: Json = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    facts: Json = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    turns: list[Turn] = field(default_factory=list)
    rounds: list[list[Call]] = field(default_factory=list)
    stop: str | None = None
    result: Json = field(default_factory=dict)
    result_at: int | None = None
    model_names: set[str] = field(default_factory=set)

    @property
    def route(self) -> str | None:
        return LoopFacts.of(facts_in(self.run.state)).route

    @property
    def has_a_budget(self) -> bool:
        """Which a run of its task may then meet, with no job's or tenant's being spent."""
        own = (self.limits.budget_tokens, self.limits.budget_usd_micros)
        return self.stop == "budget_exceeded" or own != (None, None)

    @property
    def task_again(self) -> Json:
        return task_for(RERUN, self.task) | RefineTask(kept=kept_for(RERUN, self.kept))

    def start_again(self, overlay: Overlay, profile: Limits, more: Json) -> tuple[Json, Limits]:
        """The facts and the limits of a new run of its task, with `overlay` in place of the one that it had."""
        had = Overlay.read(OverlayTask.of(self.task).overlay or {}).own_bounds
        wanted = overlay.own_bounds
        # Only what the overlays differ in changes, since the source's own bounds may have outranked both.
        dropped = [name for name in had.keys() - wanted.keys() if getattr(self.limits, name) == had[name]]
        changes = {name: getattr(profile, name) for name in dropped} | dict(wanted.items() - had.items())
        if self.limits.read_only and (
            JobFacts.of(more).probe or self.limits.unattended
        ):  # it may be so in its own right
            changes["read_only"] = True
        route = LoopFacts(route=overlay.model) if overlay.model and not LoopTask.of(self.task).route else LoopFacts()
        facts = self.facts | route | more
        if (allowed := JobFacts.of(self.facts).effects) is not None:
            facts |= JobFacts(effects=[effect for effect in JobFacts.of(facts).effects or () if effect in allowed])
        return facts, under_budgets_above(self.limits.model_copy(update=changes), facts_in(self.run.state))


def load(engine: Engine, run_id: str) -> Recording:
    if not (run := runs.find(engine, run_id)):
        raise Erased(run_id)
    reader = _Reader(Recording(run, stop=run.stop or run.status))
    for event in history.read_verified(engine, run, history.Position(), ()):
        if event.type == "followup_booked":
            reader.recording.stop = "completed"
            break
        reader.read(event, passages.payload_of(engine, run.id, event))
    return reader.recording


@dataclass
class _Reader:
    recording: Recording
    transcript: Transcript = field(default_factory=Transcript)
    steers: list[object] = field(default_factory=list)

    def read(self, event: StoredEvent, payload: Json) -> None:
        recording, transcript, data = self.recording, self.transcript, event.data
        self.steers += [part["content"] for part in transcript.steers[: data.get("steers", 0)]]
        transcript.apply(event, payload)
        if event.type == "run_started" and (route := LoopFacts.of(facts_in(data)).route):  # its parent's choice
            recording.facts |= LoopFacts(route=route)
        if not recording.turns:
            recording.facts |= facts_for(RERUN, facts_in(data))
            recording.labels |= {*data.get("labels", ())} if event.type != "turn_completed" else set()
            recording.task, recording.kept = transcript.task, dict(transcript.kept)
            recording.limits = Limits.model_validate(transcript.limits)
        if event.type == "turn_completed":
            self._turn(event, payload)
        elif payload.keys() & {"output", "failure"} and event.type != "tool_completed":
            recording.result, recording.result_at = payload, event.sequence
        if recording.rounds:
            self._call(event, payload)

    def _turn(self, event: StoredEvent, entry: Json) -> None:
        data, round = event.data, self.transcript.round
        replies = entry["messages"][data["reply_at"] - entry["keep"] :][:1] if "reply_at" in data else []
        self.recording.model_names |= {reply["model_name"] for reply in replies if reply.get("model_name")}
        sent = {part["tool_call_id"]: part["args"] for reply in replies for part in reply["parts"] if "args" in part}
        decisions = data.get("decisions") or [_DECISIONS[call["status"]] for call in data.get("calls", ())]
        calls = (
            [
                Call(record.tool, as_arguments(sent.get(record.id)), decision, record, round)
                for record, decision in zip(round.calls, decisions, strict=True)
            ]
            if round
            else []
        )
        cut_off = any(reply.get("finish_reason") == "length" for reply in replies)
        made = [[p["tool_name"], as_arguments(p["args"])] for reply in replies for p in reply["parts"] if "args" in p]
        self.recording.turns.append(
            Turn(self.steers, reply_text(event, entry) if replies else "", calls, cut_off, made)
        )
        if calls:
            self.recording.rounds.append(calls)
        self.recording.result, self.steers = {}, []

    def _call(self, event: StoredEvent, payload: Json) -> None:
        data, calls = event.data, self.recording.rounds[-1]
        if event.type in ("tool_completed", "tool_failed") and "position" in data:
            call = calls[data["position"]]
            call.replay, call.failure, call.child = data.get("replay"), payload.get("failure"), data.get("lone_child")
            call.result = payload if "parts" in payload else None
            call.labels += data.get("brought", ())
            call.tokens += _tokens(data)
        elif event.type == "delegation_requested":
            records = MeshFacts.of(facts_in(self.recording.run.state)).delegations
            calls[data["position"]].tokens += sum(
                _tokens(each) for each in records if each["request"] == event.sequence
            )
        elif event.type in ("child_changed", "peer_replied"):
            brought = data.get("peer_labels") or data.get("state", {}).get("labels", ())
            for call in (call for call in calls if call.tool == "delegate" and not call.record.result):
                call.labels += brought


def _tokens(data: Json) -> int:
    return sum(data.get("usage", {}).get(name, 0) for name in ("input_tokens", "output_tokens"))


def as_arguments(sent: object) -> object:
    """Providers send the same arguments as JSON text or as an object."""
    try:
        return json.loads(sent) if isinstance(sent, str) and sent else sent or {}
    except ValueError:
        return sent
