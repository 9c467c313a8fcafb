"""An output is read back as the class that it was, and a pending call shows its tool's metadata."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import ApprovalRequired, CallDeferred

from tests.scripted import Script, call, run


class Approve(BaseModel):
    reason: str


@dataclass
class Reject:
    reason: str


class TheirReject(BaseModel):
    reason: str


def test_a_member_of_a_union_is_never_read_as_another(deploy):
    done = run(deploy(Script(call("final_result_Reject", reason="fraud")).agent(output_type=Approve | Reject)))

    assert done.output_or_raise(Approve | Reject) == Reject("fraud")
    assert done.output_or_raise(TheirReject).reason == done.output_or_raise(dict)["reason"] == "fraud"
    with pytest.raises(ValueError, match="a Reject, not a Approve"):
        done.output_or_raise(Approve)


@pytest.mark.parametrize(
    ("alias", "sent", "shown"),
    [
        ("alias", "amountDue", "amountDue"),
        ("validation_alias", "amountDue", "due"),
        ("serialization_alias", "due", "amountDue"),
    ],
)
def test_a_field_with_an_alias_comes_back_whole(deploy, alias, sent, shown):
    class Invoice(BaseModel):
        due: int = Field(0, **{alias: "amountDue"})

    done = run(deploy(Script(call("final_result", response=[{sent: 120}])).agent(output_type=list[Invoice])))

    assert done.output_or_raise(list[Invoice])[0].due == 120
    assert done.output == done.output_or_raise(list[dict]) == [{shown: 120}]


@pytest.mark.parametrize(("wait", "listed_in"), [(CallDeferred, "deferred"), (ApprovalRequired, "approvals")])
def test_a_pending_call_shows_the_metadata_that_its_tool_gave(deploy, wait, listed_in):
    agent = Script(call("export")).agent()

    @agent.tool_plain
    def export():
        raise wait(metadata={"ticket": 4711})

    assert getattr(run(deploy(agent)), listed_in)[0].metadata == {"ticket": 4711}
