"""Outlast as a new user gets it: in an environment of its own, away from the checkout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.local.project import error_line

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

CHECKOUT = Path(__file__).parents[2]


def uv(*arguments):
    subprocess.run([Path(sys.executable).with_name("uv"), "--quiet", *arguments], cwd=CHECKOUT, check=True)


def demo_after_installing(folder, requirement):
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", "--constraint", "constraints.txt", requirement)
    return subprocess.run(
        [folder / "venv/bin/outlast", "demo"], cwd=folder, capture_output=True, text=True, timeout=240
    )


def test_the_demo_runs_from_a_wheel(tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    done = demo_after_installing(tmp_path, f"outlast[local] @ {wheel.as_uri()}")
    assert (done.returncode, done.stderr) == (0, "")
    assert "The run is waiting, for the reason `outage`" in done.stdout
    counts = dict(re.findall(r"^([A-Z].+): +(\d.*)$", done.stdout, re.M))
    assert int(refused := counts.pop("Requests that were refused")) >= 2
    assert counts == {
        "What the ledger has of them": f"{refused} rows, 0 tokens, $0",
        "Model calls before the kill": "2",
        "Model calls after the kill": "1",
        "Order lookups": "1",
        "Refunds made": "1",
    }


def test_from_a_git_url_without_the_extra_the_demo_says_what_to_install(tmp_path):
    done = demo_after_installing(tmp_path, f"outlast @ git+{CHECKOUT.as_uri()}")
    assert 'pip install "outlast[local] @' in error_line(done)
