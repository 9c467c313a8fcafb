"""All that users' programs can rely on. `python -m tests.promises.surface` records it.

Record it only to add. What a release has offered must stay.
"""

import ast
import dataclasses
import inspect
import json
from pathlib import Path

import typer
from pydantic import BaseModel

import outlast
import outlast_cdk
from outlast import cli, testing
from outlast.api.routes import openapi
from outlast.harness import ProfileArguments
from outlast.local.in_process import Deployment
from outlast.loop.context import CallInfo

OPENAPI, NAMES = Path(__file__).with_name("openapi.json"), Path(__file__).with_name("names.txt")


def openapi_now():
    return json.dumps(json.loads(openapi().body), indent=0, sort_keys=True) + "\n"


def names_now():
    offered = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (outlast, outlast_cdk)
        for name in module.__all__
    }
    offered |= {"current_call()": CallInfo, "outlast_deploy()": Deployment}
    lines = [line for name, thing in offered.items() for line in _describe(name, thing)]
    lines += [f"outlast.Harness.add keyword {name}" for name in ProfileArguments.__annotations__]
    lines += [f"fixture {name}" for name in vars(testing) if name.startswith("outlast_")]
    return "\n".join(sorted({*lines, *_commands("outlast", typer.main.get_command(cli.app))})) + "\n"


def _describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}({_parameters(thing)})"
        return
    if issubclass(thing, BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    elif dataclasses.is_dataclass(thing):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_")
    for owner in (each for each in thing.__mro__ if each.__module__.startswith("outlast")):
        yield from (f"{name}.{attribute}" for attribute in _attributes(owner))
        for member, value in vars(owner).items():
            value = value.__func__ if isinstance(value, classmethod) else value
            if isinstance(value, property) and not member.startswith("_"):
                yield f"{name}.{member}"
            elif inspect.isfunction(value) and (member == "__init__" or not member.startswith("_")):
                yield f"{name}.{member}({_parameters(value)})"


def _attributes(owner):
    """Those that its methods set."""
    nodes = ast.walk(ast.parse(inspect.getsource(owner)))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if ast.unparse(node.value) == "self" and node.attr[0] != "_"]


def _parameters(function):
    signature = inspect.signature(function)
    plain = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(plain))[1:-1].replace("Ellipsis", "")


def _commands(name, command):
    yield " ".join([name, *(parameter.opts[0] for parameter in command.params)])
    for word, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", below)


if __name__ == "__main__":
    OPENAPI.write_text(openapi_now())
    NAMES.write_text(names_now())
