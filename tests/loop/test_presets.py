import ast
from importlib.util import find_spec
from pathlib import Path

import pytest
from pydantic import BaseModel, ValidationError
from pydantic_ai import AgentSpec, SystemPromptPart
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Preset
from outlast.harness import ProfileArguments
from outlast.loop.definition import Profile
from outlast.loop.feature import features
from tests.scripted import Script, call, run

TEXT = """\
$schema: ./schema.json
name: support
model: bedrock:needs-no-credentials-to-be-built
system_prompt: [Soyez brève., Soyez aimable.]
instructions: |
  Aidez Zoë.

  Merci.
capabilities: [SelfHealing]
policy: {write: ask}
max_steps: 3
usage_limits: {tool_calls_limit: 5}
model_recovery: true
"""


def load(tmp_path, data):
    (path := tmp_path / "support.yaml").write_bytes(data)
    return Preset.from_file(path)


def refund(amount: int) -> str:
    return "refunded"


@pytest.mark.parametrize("saved", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), f"\n\n{TEXT}\n\n", TEXT.rstrip()])
def test_a_preset_loads_however_it_was_saved(tmp_path, saved):
    preset = load(tmp_path, saved.encode())

    assert preset == load(tmp_path, TEXT.encode())
    assert (preset.instructions, preset.usage_limits.request_limit) == ("Aidez Zoë.\n\nMerci.\n", 1000)


@pytest.mark.parametrize("line", ["max_stpes: 3", "policy: {wrte: ask}", "usage_limits: {reqest_limit: 1}"])
def test_a_misspelt_key_is_named(tmp_path, line):
    with pytest.raises(ValidationError, match=r"stpes|wrte|reqest"):
        load(tmp_path, f"name: a\n{line}".encode())


def test_an_update_replaces_whole_fields_in_a_validated_copy(tmp_path):
    preset = load(tmp_path, TEXT.encode()).with_updates(model_settings={"temperature": 1, "stop_sequences": ["x"]})
    other = preset.with_updates({"$schema": "other.json"}, usage_limits={"request_limit": None})
    other.model_settings["stop_sequences"].append("y")

    assert (other.json_schema_path, other.usage_limits.tool_calls_limit, other.max_steps) == ("other.json", None, 3)
    assert (preset.usage_limits.tool_calls_limit, preset.model_settings["stop_sequences"]) == (5, ["x"])
    for updates in ({"max_stpes": 1}, {"max_steps": -1}, {"$schema": "a", "json_schema_path": "b"}):
        with pytest.raises(ValueError, match=r"max_st|twice"):
            preset.with_updates(updates)
    with pytest.raises(ValidationError, match="frozen"):
        preset.max_steps = 4


def test_a_preset_runs_through_a_crash_with_its_prompts_and_policy(tmp_path, deploy):
    preset, script = load(tmp_path, TEXT.encode()), Script(call("refund", amount=1))
    Harness().add(preset)
    deployment = deploy(preset, build={"model": FunctionModel(script.respond), "tools": [refund]}, max_steps=1)
    deployment.crash_next("model")
    waiting = run(deployment)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)

    assert deployment.client.wait(waiting.run_id).output == "done"
    prompts = [part.content for part in script.requests[-1][0].parts if isinstance(part, SystemPromptPart)]
    assert (prompts, script.infos[-1].instructions) == (["Soyez brève.", "Soyez aimable."], "Aidez Zoë.\n\nMerci.")


def test_a_plain_spec_gets_every_default_and_one_output_contract(deploy):
    class Answer(BaseModel):
        n: int

    spec = AgentSpec(name="support", output_schema=Answer.model_json_schema())
    with pytest.raises(ValueError, match="declared twice"):
        Harness().add(spec, build={"output_type": Answer})

    model = FunctionModel(Script(call("final_result", n=1)).respond)
    assert run(deploy(spec, build={"model": model})).output == {"n": 1}


def test_keywords_are_those_of_a_preset_and_are_checked_alike():
    assert ProfileArguments.__annotations__.keys() == Profile.model_fields.keys()
    nodes = ast.walk(ast.parse(Path(find_spec("outlast.preset").origin).read_text()))
    [typed] = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name == "Profile"]
    declared = {feature.options.__name__ for feature in features() if feature.options}
    assert {ast.unparse(base).rpartition(".")[2] for base in typed.bases} == {*declared, "LoopProfile"}
    for wrong in ({"max_stpes": 1}, {"max_steps": -1}):
        with pytest.raises(ValidationError, match="max_st"):
            Harness().add(Script().agent(), **wrong)
