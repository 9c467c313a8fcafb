"""What users do in a seed. To add a scenario, write a function of the world and a tag, and list it."""

from datetime import timedelta

from tests.faults import agent, jobs, mesh, named
from tests.faults.invariants import require, the_budget_holds
from tests.faults.users import after_steps, post

RACES = (
    "decision won",
    "decision lost to a decision",
    "decision lost to a deadline or an end",
    "cancel won",
    "steer taken",
    "steer too late",
    "run erased",
    "all retried at once",
    *named.RACES,
    *mesh.RACES,
    *jobs.RACES,
)


def budget(world):
    """Set before the first run, in some seeds. A reservation is about 10,000 tokens."""
    if tokens := world.rng.choice((0, 0, 0, 0, 12_000, 25_000)):
        world.simulator.database.all(b"INSERT INTO outlast.budgets VALUES ('acme', 'month', %(tokens)s)", tokens=tokens)
        world.watchers.append(lambda: the_budget_holds(world.simulator.database))
    return tokens


def an_agent_with_approvers(world, tag):
    rng, seen = world.rng, set()
    cancels = rng.random() < 0.25
    steers = rng.choice(([], [], ["left"], ["left", "right", "left"]))

    def note(what, **facts):
        world.journal.append({"what": what, "tag": tag, **facts})

    def started(status, run):
        require(status == 201, run)
        note("started", run_id=run["run_id"])
        world.watchers.append(lambda: watch(run["thread_id"]))

    def watch(thread_id):
        query = b"SELECT id, status FROM outlast.runs WHERE thread_id = %(id)s ORDER BY thread_position DESC"
        run_id, status = world.simulator.database.one(query, id=thread_id).values()
        if status == "failed" and run_id not in seen:
            seen.add(run_id)
            if rng.random() < 0.85:  # some are retried too soon, and fail again
                world.after(world.outages.seconds_left() * rng.choice((0.5, 1, 1)), retry, run_id)
        if cancels and "cancel" not in seen and rng.random() < 0.15:
            seen.add("cancel")
            world.after(0, cancel, run_id)
        if steers and rng.random() < 0.1:
            world.after(0, steer, run_id, steers.pop())
        query = b"SELECT signal, deadline FROM outlast.waits WHERE run_id = %(id)s ORDER BY signal"
        for wait in world.simulator.database.all(query, id=run_id):
            if (run_id, wait["signal"]) not in seen:
                seen.add((run_id, wait["signal"]))
                time = rng.choice([world.now] * 4 + [wait["deadline"] + timedelta(seconds=s) for s in (-1, 0, 1)])
                if cancels and rng.random() < 0.3:
                    world.at(time, cancel, run_id)
                for _ in range(rng.choice((0, 1, 1, 1, 2, 2))):
                    world.at(time, decide, run_id, wait["signal"], agent.decision(rng))

    def retry(run_id):
        def answered(status, reply):
            require(status in (201, 202), reply)
            note("retried", run_id=run_id)
            world.counts["all retried at once"] += status == 202

        if rng.random() < 0.3 and not world.erases:  # a retry is a copy, which would outlive its source
            post(world, "/v1/retries", {"kind": "planned"}, answered, **{"idempotency-key": run_id})
        else:
            post(world, f"/v1/runs/{run_id}/retry", {}, answered)

    def decide(run_id, signal, decision):
        def answered(status, reply):
            require(status in (200, 409), reply)
            if status == 200:
                note("accepted", signal=signal, decision=decision)
            world.counts[RACES[(None, "already_decided", "wait_closed").index(reply.get("code"))]] += 1

        note("offered", signal=signal, decision=decision)
        post(world, f"/v1/runs/{run_id}/signals/{signal}", decision, answered)

    def steer(run_id, input):
        def answered(status, reply):
            require(status in (200, 409), reply)
            if status == 200:
                note("steered", run_id=run_id, input=input)
            world.counts["steer taken" if status == 200 else "steer too late"] += 1

        post(world, f"/v1/runs/{run_id}/steer", {"input": input, "input_id": input}, answered)

    def cancel(run_id):
        def answered(status, run):
            require(status == 200, run)
            note("cancelled", run_id=run_id, status=run["status"])
            world.counts["cancel won"] += run["status"] == "cancelled"

        post(world, f"/v1/runs/{run_id}/cancel", None, answered)

    body = agent.plan(rng, tag) | {"approval_timeout": rng.choice((20, 600, 3600))}
    body |= rng.choice(({}, {"outage_timeout": 30}))
    world.after(0, lambda: post(world, "/v1/runs", body, started, **{"idempotency-key": tag}))


def a_run_that_is_erased(world, tag):
    def started(status, run):
        require(status == 201, run)
        world.after(
            world.rng.choice((0, 0, 1, 31, 60)), after_steps, world, world.rng.randrange(8), erase, run["run_id"]
        )

    def erase(run_id):
        def answered(status, report):
            require(status == 202 and report["runs_deleted"] == 1, report)
            world.journal.append({"what": "erased", "tag": tag, "run_id": run_id})
            world.counts["run erased"] += 1

        post(world, f"/v1/runs/{run_id}", None, answered, method="DELETE")

    world.erases = True
    body = agent.plan(world.rng, tag) | {"context": {"padding": agent.TOO_BIG_FOR_A_ROW}}
    world.after(0, lambda: post(world, "/v1/runs", body, started, **{"idempotency-key": tag}))


SCENARIOS = [an_agent_with_approvers] * 9 + [a_run_that_is_erased] + [named.a_named_agent] * 3
SCENARIOS += [mesh.a_tree] * 2 + [mesh.two_agents_that_ask_each_other, jobs.a_sample, jobs.refine_runs_that_race]
