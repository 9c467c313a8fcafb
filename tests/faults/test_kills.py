import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_run_is_lost_to_kills_and_a_postgres_crash():
    command = [sys.executable, "-m", "tests.faults.soak", "--runs=10"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    counts = {name: int(count) for count, name in re.findall(r"^ +(\d+)  (.+)$", done.stdout, re.M)}
    assert min(counts["kills"], counts["Postgres crashes"], counts["runs completed"]) > 0
