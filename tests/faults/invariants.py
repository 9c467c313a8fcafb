"""What must hold of each run once all is quiet. To add an invariant, write a function and mark it."""

import json
from collections import defaultdict
from datetime import timedelta
from functools import wraps

from outlast.engine import history, runs
from outlast.loop.limits import Limits
from outlast.loop.transcript import Transcripts
from tests.faults.agent import TOOLS

INVARIANTS = []
WRITES = [name for name, metadata in TOOLS.items() if "effect" not in metadata]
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


def of_each_try(check):
    invariant(wraps(check)(lambda story: [check(each) for each in story.tries]))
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


class Try(Record):
    """A plain run, or a retry of one."""

    def __init__(self, engine, run):
        super().__init__(engine, run)
        self.transcript = Transcripts(engine).of(run)
        self.messages = self.transcript.closed(run)


class Story(Record):
    """A run and its retries, as one. Its `run` and its messages are the last one's."""

    def __init__(self, tries, journals):
        self.tries, self.engine, self.run, self.messages = tries, tries[-1].engine, tries[-1].run, tries[-1].messages
        self.events = [event for each in tries for event in each.events]
        self.input = tries[0].transcript.task["input"]
        self.tag, self.rounds = json.loads(self.input)
        self.journal = journals[self.tag]
        for each in tries:
            each.journal = [entry for entry in self.journal if run_of(entry) == each.run.id]
        self.executions = defaultdict(list)
        for entry in sorted(self.noted("model", "tool"), key=order_among(tries)):
            self.executions[entry["step"]].append(entry)

    def rows(self, table):
        return [row for each in self.tries for row in each.rows(table)]

    def parts(self, kind):
        return parts_in(self.messages, kind)

    def answers(self):
        """Without who gave them."""
        return {
            e.data["signal"]: {
                name: value
                for name, value in history.payload_of(self.engine, each.run.id, e).items()
                if name not in ("key_name", "groups", "is_starter")
            }
            for each in self.tries
            for e in each.of_type("wait_answered")
        }


def parts_in(messages, kind):
    return [part for message in messages for part in message["parts"] if part["part_kind"] == kind]


def run_of(entry):
    return entry["claimed"][3] if "claimed" in entry else entry.get("run_id")


def order_among(records):
    ids = [each.run.id for each in records]
    return lambda entry: (ids.index(run_of(entry)), entry["claimed"])


class Violation(AssertionError):
    pass


def require(holds, *evidence):
    if not holds:
        raise Violation(*evidence)


def the_budget_holds(database):
    over = b"""SELECT * FROM outlast.budgets b WHERE tokens < (
        SELECT sum(input_tokens + output_tokens) FROM outlast.ledger WHERE tenant = b.tenant)"""
    require(not (rows := database.all(over)), "a budget was overspent", rows)


def the_ledger_is_never_above_the_bill(database, bills, survived):
    """Only a row whose worker never got to report may stay at an estimate of a request that cost less."""
    for row in database.all(b"SELECT * FROM outlast.ledger WHERE run_id <> 'erased'"):
        request = row["run_id"], row["task"], row["attempt"]
        if row["status"] != "lost" or request in survived:
            bill = bills.pop(request, 0)
            require(row["input_tokens"] + row["output_tokens"] <= bill, "the ledger is above the bill", bill, row)


def recorded_writes_stand(records, messages, executions):
    """Each is in the conversation, and was its call's last execution in any of these runs."""
    kept = [str(part["content"]) for part in parts_in(messages, "tool-return")]
    for record in records:
        for event in record.of_type("tool_completed"):
            if event.data["tool"] in WRITES and event.data["outcome"] == "success":
                [part] = history.payload_of(record.engine, record.run.id, event)["parts"]
                require(any(text.startswith(part["content"]) for text in kept), "a finished write was forgotten", part)
                last = max((e for e in executions if e["step"] == part["tool_call_id"]), key=order_among(records))
                require(part["content"].startswith(last["nonce"]), "a finished write ran again", part, last)


def check_all(engine, journal):
    """Every run's story, once it has been checked."""
    journals = defaultdict(list)
    for entry in journal:
        journals[entry["tag"]].append(entry)
    threads = defaultdict(list)
    for run in reversed(runs.newest(engine, "loop", 100 * len(journals) + 1, runs.Filters(kind="planned"))):
        threads[run.thread_id].append(Try(engine, run))
    started = sorted(entry["run_id"] for entry in journal if entry["what"] == "started")
    require(sorted(tries[0].run.id for tries in threads.values()) == started, "each start makes exactly one run")
    the_budget_holds(engine.database)
    for problem, query in NEVER.items():
        require(not (rows := engine.database.all(query.encode())), problem, rows)
    stories = [Story(tries, journals) for tries in threads.values()]
    for story in stories:
        for check in INVARIANTS:
            try:
                check(story)
            except Violation as violation:
                events = " ".join(event.type for event in story.events)
                raise Violation(f"{check.__name__}: {story.tag} {violation}\n{events}") from None
    return stories


@of_each_try
def every_run_ends(story):
    in_time = [event for event in story.events if "late" not in event.data]
    require(story.run.ended_at and story.of_type("run_ended") == in_time[-1:], story.run.status)


@of_each_try
def a_run_ends_for_a_reason(story):
    status = story.run.status
    if status == "failed":  # only by a bad key, an outage that outlasts it, or spending every attempt at a model call
        cause = story.events[story.run.result - 1].data
        if cause.get("blocked"):
            timeout = timedelta(seconds=Limits.model_validate(story.events[0].data["limits"]).outage_timeout)
            require(cause.get("status") == 401 or story.run.ended_at - story.run.created_at >= timeout, cause)
        else:
            require(cause.get("code") == "model_unavailable" or cause.get("task") == "model", cause)
    elif status == "stopped":
        capped = story.run.state["limits"].get("budget_tokens") or story.engine.database.all(b"TABLE outlast.budgets")
        require(story.run.stop == "budget_exceeded" and capped, story.run.stop)
    elif status != "completed":
        require(status == "cancelled" and story.noted("cancelled"), status)
    require(all(entry["status"] == status for entry in story.noted("cancelled")), "a cancel's reply was overturned")


@invariant
def a_completed_run_has_followed_its_plan(story):
    extra_turns = len(story.parts("text")) - len(story.rounds) - 1
    require(story.run.status != "completed" or 0 <= extra_turns <= len(story.of_type("steered")))


@invariant
def a_failed_run_is_retried_when_asked(story):
    sources = {each.run.id for each in story.tries[:-1] if each.run.status == "failed"}
    require(len(sources) == len(story.tries) - 1 and {*map(run_of, story.noted("retried"))} <= sources, sources)


@invariant
def no_finished_write_is_forgotten(story):
    recorded_writes_stand(story.tries, story.messages, story.noted("tool"))


@invariant
def a_recorded_step_is_its_last_execution(story):
    """So no step ran again once it was recorded, and no worker committed once it was replaced."""
    turns = {f"turn-{i}": part["content"] for i, part in enumerate(story.parts("text"))}
    calls = {p["tool_call_id"]: p["content"] for p in story.parts("tool-return") if p["outcome"] == "success"}
    for step, result in (turns | calls).items():
        require(result.startswith(story.executions[step][-1]["nonce"]), step, story.executions[step])
    require(len(story.of_type("turn_completed")) == len(turns), "turns")
    stopped = [e for e in story.of_type("tool_completed") if "late" in e.data and e.data["outcome"] == "denied"]
    require(len(story.of_type("tool_completed")) - len(stopped) == len(calls), "calls")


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


@of_each_try
def a_wait_has_one_winner(story):
    closings = story.of_type("wait_answered", "wait_expired")
    for wait in story.rows("waits"):
        [winner, *others] = [e for e in closings if e.data["signal"] == wait["signal"]] or story.of_type("run_ended")
        require(not others and wait["closed_by"] == winner.sequence, wait)
        require(winner.type != "wait_expired" or winner.at >= wait["deadline"], "expired early", wait)


@invariant
def the_winner_is_the_decision_that_got_200(story):
    answers, accepted = story.answers(), story.noted("accepted")
    require({entry["signal"] for entry in accepted} == answers.keys(), accepted, answers)
    require(all(entry["decision"] == answers[entry["signal"]] for entry in accepted), accepted, answers)


@of_each_try
def sequences_have_no_gaps(story):
    require(sorted(row["sequence"] for row in story.rows("events")) == list(range(1, story.run.sequence + 1)))


@of_each_try
def history_folds_to_the_stored_state(story):
    run, workflow = story.run, story.engine.workflows[story.run.workflow]
    folded = workflow.fold(None, story.events[: run.decided])[0] if run.decided else None
    require(folded == (run.state and workflow.state.validate_python(run.state)), folded, run.state)


@of_each_try
def no_task_is_left(story):
    require(not (tasks := story.rows("tasks")), tasks)


@invariant
def every_call_has_one_result(story):
    calls, results = ([part["tool_call_id"] for part in story.parts(kind)] for kind in ("tool-call", "tool-return"))
    require(calls == results, calls, results)


@invariant
def no_acknowledged_input_is_lost(story):
    """Each is in the messages once, and a completed run has answered it."""
    steers = []
    for each in story.tries:
        steers += {entry["input"] for entry in each.noted("steered")}
        said = sorted(part["content"] for part in parts_in(each.messages, "user-prompt"))
        never_began = each.run.status == "cancelled" and not story.of_type("turn_completed")
        require(said == sorted(steers if never_began else [story.input, *steers]), said, steers)
    require(story.run.status != "completed" or story.messages[-1]["kind"] == "response")


@of_each_try
def the_ledger_has_one_row_for_each_request(story):
    """A row with no request is one whose worker was lost between reserving and sending."""
    rows = {(row["attempt"], row["task"]): row for row in story.rows("ledger")}
    requests = [tuple(entry["claimed"][1:3]) for entry in story.noted("model")]
    require(len(rows) == len(story.rows("ledger")) and len(requests) == len({*requests} & rows.keys()), requests, rows)
    require(all(row["status"] == "lost" for key, row in rows.items() if key not in requests), requests, rows)
    # A replaced worker's request may be `ok` too, although its turn was not recorded.
    texts = [part["content"] for part in parts_in(story.messages, "text")]
    recorded = [tuple(entry["claimed"][1:3]) for entry in story.noted("model") if entry["nonce"] in texts]
    require(all(rows[key]["status"] == "ok" for key in recorded), recorded, rows)


@invariant
def an_outage_spends_no_attempt(story):
    refused = [event.data for event in story.of_type("turn_failed") if event.data.get("status") == 503]
    require(all("waiting_for" in data or "retry_after" not in data for data in refused), refused)


@invariant
def a_run_keeps_to_its_budget(story):
    spent = sum(row["input_tokens"] + row["output_tokens"] for row in story.rows("ledger"))
    budget = story.events[0].data["limits"]["budget_tokens"]
    require(budget is None or spent <= budget, spent)


@of_each_try
def each_winning_decision_is_audited_once(story):
    query = b"SELECT details->>'signal' AS signal FROM outlast.audit WHERE details->>'run_id' = %(id)s"
    audited = [row["signal"] for row in story.engine.database.all(query, id=story.run.id)]
    require(sorted(filter(None, audited)) == sorted(e.data["signal"] for e in story.of_type("wait_answered")), audited)
