"""Runs the usual measures, or those named as arguments, and prints the tables of docs/performance.md."""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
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
    "waiting": ["Outlast"],
    "finding": ["Outlast"],
    "budget": ["Outlast"],
    "long_life": ["Outlast"],
    "idle_agents": ["Outlast"],
    "fan_out": ["Outlast"],
    "evaluation": ["Outlast"],
    "outage": ["Outlast"],
    "imports": ["Outlast"],
}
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
}
# What each function imports before its first piece of work. The activity function's app is the example's.
IMPORTS = {
    "api": "import outlast_functions.api",
    "workflow": "import outlast_functions.workflow, botocore.session",
    "activity": "import outlast_functions.activity, botocore.session, pydantic_ai.models.bedrock",
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def import_times():
    def once(statement):
        return float(python("-c", f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"))

    return {
        f"import_{name}_ms": statistics.median(once(code) for _ in range(5)) * 1000 for name, code in IMPORTS.items()
    }


def measure(server, name, system):
    if name == "imports":
        return import_times()
    database = f"bench_{secrets.token_hex(4)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database}")
        for step in ["die", name] if name == "resume" else [name]:
            printed = python("-m", "benchmarks.measures", step, system, make_conninfo(server, dbname=database))
        connection.execute(f"DROP DATABASE {database} WITH (FORCE)")
    return json.loads(printed.splitlines()[-1])


def main(names):
    os.environ.update(PYDANTIC_AI_NO_BANNER="1", LANGSMITH_TRACING="false")
    found = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(Path(folder, "postgres")).running() as server:
        for name in names or [name for name in SYSTEMS_OF if name != "outage"]:  # it takes longer than all the rest
            for system in SYSTEMS_OF[name]:
                found[system] |= measure(server, name, system)
                print(f"measured {name}: {system}", file=sys.stderr)

    print("\nOutlast's queue is in memory here; SQS would add its own latency to every message.\n")
    print("| |", " | ".join(found), "|\n|" + "---|" * (len(found) + 1))
    for key, label in BESIDE_PEERS.items():
        print(
            "|",
            label,
            "|",
            " | ".join(f"{values[key]:,.1f}" if values.get(key) else "" for values in found.values()),
            "|",
        )
    print("\n| Outlast alone | |\n|---|---|")
    for key, value in found["Outlast"].items():
        if key not in BESIDE_PEERS:
            print(f"| {key} | {value:,.2f} |")


main(sys.argv[1:])
