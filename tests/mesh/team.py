import json

from tests.scripted import call, stored_results

LABELS = {"read_inbox": "untrusted_input", "read_crm": "private_data"}


def labelled(agent):
    for name, label in LABELS.items():
        agent.tool_plain(name=name, metadata={"effect": "read_only", "labels": [label]})(lambda: "text")
    return agent


def ask(agent="helper", task="work"):
    return call("delegate", agent=agent, task=task)


def peers(*names, **mandate):
    return {"mandate": {"peers": names, **mandate}}


def results(deployment, run):
    """Of its `delegate` calls."""
    found = [part["content"] for part in stored_results(deployment, run) if part["tool_name"] == "delegate"]
    return [json.loads(each) if isinstance(each, str) else each for each in found]


def outcomes(deployment, run):
    return [part["outcome"] for part in stored_results(deployment, run)]
