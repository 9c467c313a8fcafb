"""Sample and refine runs in the simulation: what they are, what their users do, and what must hold of them."""

import json
from collections import Counter

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from outlast import Judge
from outlast.engine import history, runs
from tests.faults.invariants import Record, history_folds_to_the_stored_state, no_task_is_left, require
from tests.faults.users import post

RACES = ("draw selected", "overlay adopted by itself", "overlay not adopted by itself")
SETTINGS = b"""INSERT INTO outlast.policies (kind, name, body) VALUES
    ('tuned', 'sampling', '{"strategies": ["best_of_n"], "max_draws": 3, "max_concurrent_draws": 2,
                            "scorers": {"only": ["judged"]}, "judge_models": ["judge"]}'),
    ('tuned', 'refine', '{"auto_adopt": {"parts": ["guardrails"]}, "approval_timeout": "1m"}')"""


def add_to(harness, note, inside, claims):
    async def respond(messages, info):
        await inside("model")
        told = info.instructions or ""
        note({"what": "asked", "tag": "jobs", "run_id": claims[-1][3], "task": claims[-1][2], "attempt": claims[-1][1]})
        if "rubric" in told or "overlay" in told:
            reply = {"score": 1} if "rubric" in told else {"guardrails": claims[-1][3]} if "Several" in told else {}
            part = TextPart(json.dumps(reply))
        else:
            part = TextPart("done") if messages[1:] else ToolCallPart("look")
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def look() -> str:
        note({"what": "looked", "tag": "jobs", "run_id": claims[-1][3]})
        return "seen"

    agent = Agent(FunctionModel(respond), name="tuned")
    agent.tool_plain(look, metadata={"effect": "read_only"})
    harness.add(agent)
    harness.models["judge"] = agent.model
    harness.scorer("judged", Judge("Good?"))


def _start(world, path, body, key, then=lambda run: None):
    def started(status, run):
        require(status == 201, run)
        then(run)

    world.after(0, lambda: post(world, path, body, started, **{"idempotency-key": key}))


def a_sample(world, tag):
    scorer = {"id": "judged", "model": "judge"}
    body = {
        "kind": "tuned",
        "input": "hi",
        "strategy": "best_of_n",
        "draws": world.rng.choice((1, 2, 3)),
        "scorer": scorer,
    }
    _start(world, "/v1/samples", body, tag)


def refine_runs_that_race(world, tag):
    def watch(run):
        def when_it_has_ended():
            query = b"SELECT status FROM outlast.runs WHERE id = %(id)s AND ended_at IS NOT NULL"
            if ended := world.simulator.database.one(query, id=run["run_id"]):
                world.watchers.remove(when_it_has_ended)
                body = {"kind": "tuned", "sources": [run["run_id"]]}
                for number in range(
                    2 * (ended["status"] == "completed")
                ):  # the second may begin after the first's move
                    world.after(
                        number * world.rng.choice((0, 1800)), _start, world, "/v1/refinements", body, f"{tag} {number}"
                    )

        world.watchers.append(when_it_has_ended)

    _start(world, "/v1/runs", {"kind": "tuned", "input": "hi"}, tag, watch)


def check_jobs(engine, journal, late):
    counts, found = Counter(), runs.newest(engine, "loop", 200, runs.Filters(kind="tuned"))
    entries = [entry for entry in journal if entry["tag"] == "jobs"]
    for run in found:
        record = Record(engine, run)
        require(run.ended_at, "a run never ended", run.id, run.status)
        history_folds_to_the_stored_state(record)
        no_task_is_left(record)
        own = [entry for entry in entries if entry["run_id"] == run.id]
        require(
            run.purpose != "replay" or all(entry["what"] != "looked" for entry in own), "a tool ran in an evaluation"
        )
        # Each request is one attempt's, so only a step that was in flight is repeated.
        asked = [(entry["task"], entry["attempt"]) for entry in own if entry["what"] == "asked"]
        ledger = {(row["task"], row["attempt"]) for row in record.rows("ledger")}
        require(len(asked) == len({*asked} & ledger), "requests", asked, ledger)
        if run.purpose in ("sample", "refine") and run.status == "completed":
            counts += the_report_totals_the_ledger(engine, run, late)
        elif run.purpose in ("sample", "refine"):  # a key that the provider refuses fails a refine run
            failure = history.result_of(engine, run)
            require(record.of_type("task_abandoned") or (run.purpose == "refine" and "401" in str(failure)), failure)
    auto = engine.database.all(b"SELECT * FROM outlast.overlays WHERE starts_with(author, 'auto:')")
    require(len(auto) <= 1, "the daily cap was passed", auto)
    return +counts


def the_report_totals_the_ledger(engine, run, late):
    """A worker that was `late` may since have put the truth in place of an estimate."""
    report = history.result_of(engine, run)["output"]
    query = b"""SELECT count(*) AS requests, coalesce(sum(input_tokens), 0) AS input_tokens,
        coalesce(sum(output_tokens), 0) AS output_tokens FROM outlast.ledger WHERE starts_with(run_id, %(id)s)"""
    ledger, usage = engine.database.one(query, id=run.id), report["usage"]
    require(all(ledger[name] <= usage[name] for name in usage) if late else ledger == usage, "totals", ledger, report)
    if run.purpose == "sample":
        return Counter({"draw selected": report["outcome"] == "selected"})
    require(len(report["stages"]) == 3, report)
    return Counter({RACES[1]: run.stop == "auto_adopted", RACES[2]: run.stop in ("superseded", "timed_out")})
