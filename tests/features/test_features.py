import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest

from outlast.features import PACKAGES
from outlast.loop import feature
from outlast.loop.feature import Feature
from outlast.loop.hooks import Resolved, StepHooks, joined
from outlast.loop.limits import Options
from outlast.loop.stored import NOBODY, View
from tests.databases import new_database


@pytest.fixture
def program(outlast_postgres):
    def program(name, *arguments):
        with new_database(outlast_postgres) as url:
            command = [sys.executable, "-m", "tests.features.programs", name, url, *arguments]
            return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()[-1])

    return program


def load(monkeypatch, packages):
    monkeypatch.setattr(feature, "PACKAGES", packages)
    return feature.features.__wrapped__()


def test_a_feature_in_one_file_needs_only_its_entry_in_the_list(program):
    assert program("with_a_toy") == {
        "results": ["Hello, Ada!", "Hello, Bo!"],
        "counts": [2, 2, 2],
        "without_a_key": 401,
    }


def test_shuffling_the_list_changes_nothing(monkeypatch):
    for seed in range(20):
        assert load(monkeypatch, random.Random(seed).sample(PACKAGES, len(PACKAGES))) == feature.features()


@pytest.mark.slow
def test_no_order_matters_but_the_one_that_is_declared(program):
    usual, *others = (program("in_any_order_that_is_allowed", seed) for seed in ("as deployed", "1", "2"))

    assert len(usual["runs"]) > 20
    for other in others:
        assert other["order"] != usual["order"]
        assert other | {"order": None} == usual | {"order": None}


class TakenOption(Options):
    memory: bool = False


class TakenFact(View):
    route: Annotated[str, NOBODY] = ""


@pytest.mark.parametrize(
    ("package", "declared", "reason"),
    [
        ("toy", {"options": TakenOption}, "Both memory and toy declare the option `memory`"),
        ("toy", {"facts": TakenFact}, "Both the loop and toy declare the fact `route`"),
        ("toy", {"activities": {"deliver": ":deliver"}}, "Both delivery and toy declare the activity `deliver`"),
        ("toys.mesh", {}, "declare the name `mesh`"),
        ("toy", {"after": ["gone"]}, "not listed, or after each other: .*'toy': .'gone'"),
        ("toy", {"after": ["toy"]}, "not listed, or after each other"),
    ],
)
def test_a_list_that_does_not_fit_together_is_refused_with_the_reason(monkeypatch, package, declared, reason):
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(FEATURE=Feature(package, passes_on=NOBODY, **declared)))

    with pytest.raises(TypeError, match=reason):
        load(monkeypatch, [*PACKAGES, package])


def test_nothing_is_stored_without_saying_who_inherits_it():
    with pytest.raises(TypeError, match="passes_on"):
        Feature("toy")
    with pytest.raises(TypeError, match=r"Facts\.count must say who inherits it"):

        class Facts(View):
            count: int = 0


def test_a_misspelt_hook_is_refused():
    with pytest.raises(TypeError, match="judge_call is not a hook"):

        class Misspelt(StepHooks):
            def judge_call(self, step, call): ...


def test_two_features_cannot_set_one_thing():
    agreeing = [Resolved(profile={"route": "a"}), Resolved(profile={"route": "a", "max_steps": 1})]

    assert joined(agreeing).profile == {"route": "a", "max_steps": 1}
    with pytest.raises(TypeError, match=r"Two features set `profile\.route`"):
        joined([*agreeing, Resolved(profile={"route": "b"})])
