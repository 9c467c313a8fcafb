"""Today's facts about Python, the commands, the routes and the migrations.

They are reached from the public names alone, so that internal code can move and be renamed freely.
"""

import hashlib
import inspect
import re
from pathlib import Path

import httpx2
import typer
from pydantic import BaseModel, TypeAdapter

import outlast
from tests.promises.facts import of_schema
from tests.promises.signatures import is_ours, members, parameter_facts, plain, reply_model, schema_of, signature

ROLES = ("reader", "caller", "approver", "operator")


# Python


def python(deployment):
    from outlast import testing

    # Attributes that a constructor sets show only on an instance.
    run = outlast.Run.model_construct(run_id="", status="running", stop=None, failure=None)
    instances = (outlast.Harness(), outlast.ApiError(0, "", ""), outlast.RunNotCompleted(run), outlast.SelfHealing())
    examples = {type(instance): instance for instance in instances}
    facts = {}
    for word in outlast.__all__:
        name, thing = f"python {word}", getattr(outlast, word)
        if thing is outlast.Preset:
            facts |= _preset(name) | members(name, thing)
        elif inspect.isclass(thing) and issubclass(thing, BaseModel):
            facts |= reply_model(name, thing)
        elif inspect.isclass(thing):
            facts |= {name: {}} | signature(f"{name} ()", thing) | members(name, examples.get(thing, thing))
        else:
            facts |= signature(name, thing)
    for name, own in _harness_options().items():
        facts[name] = own | facts.get(name, {})

    facts |= {f"python fixture {name}": {} for name in vars(testing) if name.startswith("outlast_")}
    keywords = [
        each for each in inspect.signature(type(deployment)).parameters.values() if each.kind == each.KEYWORD_ONLY
    ]
    facts |= {
        f"python fixture outlast_deploy {each.name}": parameter_facts(each, None, each.annotation) for each in keywords
    }
    return facts | members("python fixture outlast_deploy ->", deployment)


def _preset(name):
    """Of the fields that are Pydantic AI's own, only the names are ours to keep."""
    from pydantic_ai import AgentSpec

    schema = schema_of(outlast.Preset)
    theirs = {field.alias or word: {} for word, field in AgentSpec.model_fields.items()}
    return of_schema(name, schema | {"properties": schema["properties"] | theirs}, schema, sent=True)


def _harness_options():
    """Signatures hide these in a mapping or a `**`. So set one option of each, and see which model holds it."""
    from pydantic_ai import Agent

    harness = outlast.Harness(
        refine={"proposer": "marker"}, consolidation={"max_passes": 123}, prices={"m": {"input": 123, "output": 1}}
    )
    harness.add(Agent(name="a"), guidance={"marker": ""})
    harness.schedule("a", "a", cron="1 2 3 * *")
    harness.peer("a", "a/marker")
    facts = {}
    for name, (option, value) in {
        "() refine": ("proposer", "marker"),
        "() consolidation": ("max_passes", 123),
        "() prices *": ("input", 123),
        ".add": ("guidance", {"marker": ""}),
        ".schedule": ("cron", "1 2 3 * *"),
        ".peer": ("agent_id", "a/marker"),
    }.items():
        if holders := [model for model in _models_in(harness) if getattr(model, option, None) == value]:
            schema = schema_of(type(holders[0]))
            facts |= of_schema(f"python Harness {name}", schema, schema, sent=True)
            del facts[f"python Harness {name}"]["takes"]
    return facts


def _models_in(root):
    found, seen = [root], {id(root)}
    for thing in found:
        if isinstance(thing, dict | list | tuple):
            inside = thing.values() if isinstance(thing, dict) else thing
        elif is_ours(type(thing)) or isinstance(thing, BaseModel):
            inside = getattr(thing, "__dict__", {}).values()
        else:
            continue
        found += [each for each in inside if id(each) not in seen]
        seen |= {id(each) for each in inside}
    return [thing for thing in found if isinstance(thing, BaseModel)]


# The command line


def cli():
    from outlast.cli import app

    return _command("cli", typer.main.get_command(app))


def _command(name, command):
    facts = {name: {}}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        own = {"required": True} if parameter.required else {"default": plain(parameter.default)}
        takes = TypeAdapter(parameter.type_descriptor.annotation).json_schema()
        takes = takes.get("items", takes) | {"minimum": parameter.min, "maximum": parameter.max}
        takes = {key: value for key, value in takes.items() if value is not None}
        own = of_schema("", takes, takes, sent=True, **own)[""]
        if parameter.multiple or parameter.nargs != 1:
            own["repeats"] = True
        if parameter.envvar:
            own["variable"] = parameter.envvar
        if parameter in arguments:
            facts[f"{name} {parameter.name.upper()}"] = own | {"position": arguments.index(parameter)}
        else:
            facts |= {f"{name} {flag}": own for flag in (*parameter.opts, *parameter.secondary_opts)}
    for word, below in getattr(command, "commands", {}).items():
        facts |= _command(f"{name} {word}", below)
    return facts


# HTTP


def http(deployment):
    client = httpx2.Client(base_url="http://outlast.test", transport=deployment.transport)
    keys = {"nobody": ""} | {role: deployment.client.create_key(role).key for role in ROLES}
    of_a_tenant = deployment.client.create_key("operator", tenant="acme").key
    document, facts = client.get("/v1/openapi.json").json(), {}

    def refusal(method, path, key):
        reply = client.request(method, re.sub(r"\{\w+\}", "x", path), headers={"x-api-key": key})
        return reply.json()["code"] if reply.headers.get("content-type") == "application/problem+json" else None

    for path, methods in document["paths"].items():
        for method, route in methods.items():
            name = f"http {path} {method.upper()}"
            # By asking, because the document could say one thing while the check does another.
            admitted = (
                r for r, key in keys.items() if refusal(method, path, key) not in ("missing_key", "role_too_low")
            )
            facts[name] = {
                "role": next(admitted, None),
                "tenant_keys": refusal(method, path, of_a_tenant) != "tenant_key",
            }
            facts |= _route(name, route, document)
    return facts


def _route(name, route, document):
    facts = {}
    for each in route.get("parameters", ()):
        if each["in"] != "path":
            required = {"required": True} if each["required"] else {}
            facts |= of_schema(f"{name} {each['in']}:{each['name']}", each["schema"], document, sent=True, **required)
    if body := route.get("requestBody"):
        required = {"required": True} if body.get("required") else {}
        facts |= of_schema(
            f"{name} body", body["content"]["application/json"]["schema"], document, sent=True, **required
        )
    for status, reply in route["responses"].items():
        if status.startswith("2"):
            [content] = reply["content"].values()
            facts |= of_schema(f"{name} {status}", content.get("schema", {}), document, sent=False)
    return facts


# What is stored


def stored():
    migrations = Path(outlast.__file__).parent.rglob("[0-9][0-9][0-9][0-9]_*.sql")
    files = [*migrations, *Path(__file__).with_name("dumps").iterdir()]
    return {f"stored {file.name}": {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()} for file in files}
