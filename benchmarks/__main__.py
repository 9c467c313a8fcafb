"""Runs the usual measures, or those named as arguments, and prints the tables of docs/performance.md."""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from outlast.local.postgres import EmbeddedPostgres

DURABLE = ["Outlast", "Outlast, unchained", "DBOS", "LangGraph", "LangGraph, delta"]
SYSTEMS_OF = {
    "turns": [*DURABLE, "Plain Pydantic AI", "Floor"],
    "resume": [name for name in DURABLE if "unchained" not in name],
    "concurrent": DURABLE,
    "steps": ["Outlast", "DBOS"],
    "share": ["Outlast"],
    "model_wait": ["Outlast"],
    "waiting": ["Outlast"],
    "finding": ["Outlast"],
    "budget": ["Outlast"],
    "long_life": ["Outlast"],
    "idle_agents": ["Outlast"],
    "fan_out": ["Outlast"],
    "evaluation": ["Outlast"],
    "outage": ["Outlast"],
    "imports": ["Outlast", "Outlast, format 1"],
}
# The systems take turns at these, since the machine's speed drifts.
ROUNDS = dict.fromkeys(("turns", "resume", "concurrent", "model_wait", "imports"), 5)
RELEASE = "3870347"
BESIDE_PEERS = {
    "ms_50": "ms a turn, N = 50",
    "ms_200": "ms a turn, N = 200",
    "commits": "Write commits a turn",
    "messages": "Messages a turn",
    "kib": "KiB stored, N = 200",
    "resume_ms": "ms to resume at turn 200",
    "ms_1000_steps": "ms for a function of 1,000 steps",
    "ms_10000_steps": "ms for one of 10,000",
    "runs_per_s": "Runs a second, 100 of N = 5",
    **{f"import_{name}_ms": f"ms to import the {name} function" for name in ("api", "workflow", "activity")},
}
# What each function imports before its first piece of work. The activity function's app is the example's.
IMPORTS = {
    "api": "import outlast_functions.api",
    "workflow": "import outlast_functions.workflow, botocore.session",
    "activity": "import outlast_functions.activity, botocore.session, pydantic_ai.models.bedrock",
}


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout


@cache
def released(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE, "shared", "functions"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    python("-m", "compileall", "-q", f"{folder}/shared", f"{folder}/functions")
    return {"PYTHONPATH": f"{folder}/shared{os.pathsep}{folder}/functions"}


def import_times(**variables):
    timed = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    return {
        f"import_{name}_ms": float(python("-c", timed.format(code), **variables)) * 1000
        for name, code in IMPORTS.items()
    }


def measure(server, folder, name, system):
    if name == "imports":
        return import_times(**{} if system == "Outlast" else released(folder))
    database = f"bench_{secrets.token_hex(4)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database}")
        for step in ["die", name] if name == "resume" else [name]:
            printed = python("-m", "benchmarks.measures", step, system, make_conninfo(server, dbname=database))
        connection.execute(f"DROP DATABASE {database} WITH (FORCE)")
    return json.loads(printed.splitlines()[-1])


def shown(values, digits):
    median, least, most = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return median if least == most else f"{median} ({least} to {most})"


def main(names):
    os.environ.update(PYDANTIC_AI_NO_BANNER="1", LANGSMITH_TRACING="false")
    found = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(Path(folder, "postgres")).running() as server:
        for name in names or [name for name in SYSTEMS_OF if name != "outage"]:  # it takes longer than all the rest
            for system in SYSTEMS_OF[name] * ROUNDS.get(name, 1):
                for key, value in measure(server, folder, name, system).items():
                    found[system][key].append(value)
                print(f"measured {name}: {system}", file=sys.stderr)

    print("\nOutlast's queue is in memory here; SQS would add its own latency to every message.\n")
    print("| |", " | ".join(found), "|\n|" + "---|" * (len(found) + 1))
    for key, label in BESIDE_PEERS.items():
        if any(cells := [shown(each[key], 1) if any(each.get(key, ())) else "" for each in found.values()]):
            print("|", label, "|", " | ".join(cells), "|")
    print("\n| Outlast alone | |\n|---|---|")
    for key, values in found["Outlast"].items():
        if key not in BESIDE_PEERS:
            print(f"| {key} | {shown(values, 2)} |")


main(sys.argv[1:])
