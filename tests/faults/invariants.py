"""What must hold of each run once all is quiet. To add an invariant, write a function and mark it."""

import json
from collections import defaultdict

from outlast.engine import history, runs
from outlast.loop.transcript import Transcripts
from tests.faults.agent import TOOLS

INVARIANTS = []
# What must hold of the whole database.
NEVER = {
    "a reservation leaked": "SELECT * FROM outlast.ledger WHERE status = 'reserved'",
    "the sums are not the ledger's": """
        SELECT * FROM outlast.spending s WHERE tokens <> (
            SELECT coalesce(sum(input_tokens + output_tokens), 0) FROM outlast.ledger
            WHERE tenant = s.tenant AND date_trunc(per, at, 'UTC') = since
        )""",
    "a key has no run": """
        SELECT owner FROM outlast.data_keys WHERE owner <> 'deployment'
        EXCEPT SELECT id FROM outlast.runs EXCEPT SELECT id FROM outlast.memories""",
    "an erasure is unfinished": "SELECT * FROM outlast.prefixes",
}


def invariant(check):
    INVARIANTS.append(check)
    return check


class Record:
    """One run, as the database and the journal tell it."""

    def __init__(self, engine, run):
        self.engine, self.run, self.journal = engine, run, []
        self.events = history.read(engine, run.id, 0, run.sequence)

    def noted(self, *whats):
        return [entry for entry in self.journal if entry["what"] in whats]

    def of_type(self, *types):
        return [event for event in self.events if event.type in types]

    def rows(self, table):
        return self.engine.database.all(f"SELECT * FROM outlast.{table} WHERE run_id = %(id)s".encode(), id=self.run.id)


class Story(Record):
    def __init__(self, engine, run, journals):
        super().__init__(engine, run)
        transcript = Transcripts(engine).of(run)
        self.messages = transcript.closed(run)
        self.input = transcript.task["input"]
        self.tag, self.rounds = json.loads(self.input)
        self.journal = journals[self.tag]
        self.executions = defaultdict(list)
        for entry in sorted(self.noted("model", "tool"), key=lambda entry: entry["claimed"]):
            self.executions[entry["step"]].append(entry)

    def parts(self, kind):
        return [part for message in self.messages for part in message["parts"] if part["part_kind"] == kind]

    def answers(self):
        return {
            e.data["signal"]: self.engine.codec.decode(self.run.id, e.payload) for e in self.of_type("wait_answered")
        }


class Violation(AssertionError):
    pass


def require(holds, *evidence):
    if not holds:
        raise Violation(*evidence)


def the_budget_holds(database):
    over = b"""SELECT * FROM outlast.budgets b WHERE tokens < (
        SELECT sum(input_tokens + output_tokens) FROM outlast.ledger WHERE tenant = b.tenant)"""
    require(not (rows := database.all(over)), "a budget was overspent", rows)


def check_all(engine, journal):
    """Every run's story, once it has been checked."""
    journals = defaultdict(list)
    for entry in journal:
        journals[entry["tag"]].append(entry)
    found = runs.newest(engine, "loop", len(journals) + 1, kind="planned")
    started = sorted(entry["run_id"] for entry in journal if entry["what"] == "started")
    require(sorted(run.id for run in found) == started, "each start makes exactly one run")
    the_budget_holds(engine.database)
    for problem, query in NEVER.items():
        require(not (rows := engine.database.all(query.encode())), problem, rows)
    stories = [Story(engine, run, journals) for run in found]
    for story in stories:
        for check in INVARIANTS:
            try:
                check(story)
            except Violation as violation:
                events = " ".join(event.type for event in story.events)
                raise Violation(f"{check.__name__}: {story.tag} {violation}\n{events}") from None
    return stories


@invariant
def every_run_ends(story):
    require(story.run.ended_at and story.of_type("run_ended") == story.events[-1:], story.run.status)


@invariant
def a_run_ends_for_a_reason(story):
    status = story.run.status
    if status == "failed":  # only by spending every attempt at a model call
        cause = story.events[story.run.result - 1].data
        require(cause.get("code") == "model_unavailable" or cause.get("task") == "model", cause)
    elif status == "stopped":
        capped = story.run.state["limits"].get("budget_tokens") or story.engine.database.all(b"TABLE outlast.budgets")
        require(story.run.stop == "budget_exceeded" and capped, story.run.stop)
    elif status == "completed":
        require(0 <= len(story.parts("text")) - len(story.rounds) - 1 <= len(story.of_type("steered")))
    else:
        require(status == "cancelled" and story.noted("cancelled"), status)
    require(all(entry["status"] == status for entry in story.noted("cancelled")), "a cancel's reply was overturned")


@invariant
def a_recorded_step_is_its_last_execution(story):
    """So no step ran again once it was recorded, and no worker committed once it was replaced."""
    turns = {f"turn-{i}": part["content"] for i, part in enumerate(story.parts("text"))}
    calls = {p["tool_call_id"]: p["content"] for p in story.parts("tool-return") if p["outcome"] == "success"}
    for step, result in (turns | calls).items():
        require(result.startswith(story.executions[step][-1]["nonce"]), step, story.executions[step])
    require(len(story.of_type("turn_completed")) == len(turns), "turns")
    require(len(story.of_type("tool_completed")) == len(calls), "calls")


@invariant
def an_at_most_once_tool_never_repeats(story):
    for entry in story.noted("tool"):
        require(len(story.executions[entry["step"]]) == 1 or "at_most_once" not in TOOLS[entry["tool"]], entry)


@invariant
def a_call_has_one_key_of_its_own(story):
    pairs = {(entry["step"], entry["key"]) for entry in story.noted("tool")}
    require(len(pairs) == len({step for step, _ in pairs}) == len({key for _, key in pairs}), pairs)


@invariant
def a_gated_tool_runs_only_as_approved(story):
    answers = {signal.rpartition(":")[2]: answer for signal, answer in story.answers().items()}
    offered = []
    for entry in story.journal:
        if entry["what"] == "offered":
            offered.append((entry["signal"].rpartition(":")[2], entry["decision"]))
        elif entry["what"] == "tool" and entry["tool"].startswith("gated"):
            answer = answers.get(entry["step"])
            require((entry["step"], answer) in offered and answer["decision"] != "reject", entry, answer)
            require(entry["amount"] == answer.get("arguments", {"amount": 1})["amount"], entry, answer)


@invariant
def a_wait_has_one_winner(story):
    closings = story.of_type("wait_answered", "wait_expired")
    for wait in story.rows("waits"):
        [winner, *others] = [e for e in closings if e.data["signal"] == wait["signal"]] or story.events[-1:]
        require(not others and wait["closed_by"] == winner.sequence, wait)
        require(winner.type != "wait_expired" or winner.at >= wait["deadline"], "expired early", wait)


@invariant
def the_winner_is_the_decision_that_got_200(story):
    answers, accepted = story.answers(), story.noted("accepted")
    require({entry["signal"] for entry in accepted} == answers.keys(), accepted, answers)
    require(all(entry["decision"] == answers[entry["signal"]] for entry in accepted), accepted, answers)


@invariant
def sequences_have_no_gaps(story):
    require(sorted(row["sequence"] for row in story.rows("events")) == list(range(1, story.run.sequence + 1)))


@invariant
def history_folds_to_the_stored_state(story):
    run, workflow = story.run, story.engine.workflows[story.run.workflow]
    folded = workflow.fold(None, story.events[: run.decided])[0] if run.decided else None
    require(folded == (run.state and workflow.state.validate_python(run.state)), folded, run.state)


@invariant
def no_task_is_left(story):
    require(not (tasks := story.rows("tasks")), tasks)


@invariant
def every_call_has_one_result(story):
    calls, results = ([part["tool_call_id"] for part in story.parts(kind)] for kind in ("tool-call", "tool-return"))
    require(calls == results, calls, results)


@invariant
def an_acknowledged_steer_is_in_the_messages_once_and_is_answered(story):
    steers = sorted(part["content"] for part in story.parts("user-prompt") if part["content"] != story.input)
    require(steers == sorted({entry["input"] for entry in story.noted("steered")}), steers)
    require(story.run.status != "completed" or story.messages[-1]["kind"] == "response")


@invariant
def the_ledger_has_one_row_for_each_request(story):
    """A row with no request is one whose worker was lost between reserving and sending."""
    rows = {(row["attempt"], row["task"]): row for row in story.rows("ledger")}
    requests = [tuple(entry["claimed"][1:3]) for entry in story.noted("model")]
    require(len(rows) == len(story.rows("ledger")) and len(requests) == len({*requests} & rows.keys()), requests, rows)
    require(all(row["status"] == "lost" for key, row in rows.items() if key not in requests), requests, rows)
    require(sum(row["status"] == "ok" for row in rows.values()) == len(story.of_type("turn_completed")), rows)


@invariant
def an_outage_costs_nothing(story):
    waited = [event for event in story.of_type("turn_failed") if "waiting_for" in event.data]
    refused = [row for row in story.rows("ledger") if row["status"] == "refused"]
    require(not any(row["input_tokens"] or row["output_tokens"] for row in refused), refused)
    require(len(refused) <= len(waited), refused, waited)  # so none spent an attempt


@invariant
def a_run_keeps_to_its_budget(story):
    spent = sum(row["input_tokens"] + row["output_tokens"] for row in story.rows("ledger"))
    budget = story.events[0].data["limits"]["budget_tokens"]
    require(budget is None or spent <= budget, spent)


@invariant
def each_winning_decision_is_audited_once(story):
    query = b"SELECT details->>'signal' AS signal FROM outlast.audit WHERE details->>'run_id' = %(id)s"
    audited = [row["signal"] for row in story.engine.database.all(query, id=story.run.id)]
    require(sorted(audited) == sorted(story.answers()), audited)
