"""What users can rely on, as facts by name, and whether today's facts keep a release's.

A name is a path of words, such as `cli runs list --limit`. Its facts are a small dict:

- `takes`: for what a user sends, the bounds of each type that is accepted. It may widen.
- `gives`: for what a user receives, its types. They may narrow.
- `values`: the known values of what a user receives. They may grow.
- `required`, `positional_only`, `may_be_absent`: they may be dropped, but not added.
- Any other, such as `default`, `position` or `role`, must stay as it is.
"""

import json
import math
from collections import defaultdict
from pathlib import Path

RELEASES = Path(__file__).with_name("releases")
MAX_DEPTH = 12  # a schema may hold itself
RESTRICTIONS = ("required", "positional_only", "may_be_absent")
_LEAST = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_MOST = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_OTHER_BOUNDS = ("enum", "pattern", "format", "multipleOf", "uniqueItems", "propertyNames")
# Pydantic leaves a bound under its own name when it follows a validator.
_RENAMED = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


# Comparing


def breaks(released, today):
    """A sentence for each way in which today fails a user of the release."""
    found = []
    for name, old in released.items():
        if name in today:
            found += [f"{name}: {change}" for change in _changes(old, today[name])]
        elif _parent(name) in today or _parent(name) not in released:
            found.append(f"{name}: is gone")
    for name in today.keys() - released.keys():
        owner = released.get(_parent(name))
        if today[name].get("required") and owner is not None and "object" in owner.get("takes", ["object"]):
            found.append(f"{name}: is new, and required")
    return sorted(found)


def unexpected(gave):
    """A sentence for each case that did not give what the first two words of its name say."""
    return [f"the case `{name}` gave `{each}`" for name, each in gave.items() if name.split()[:2] != each.split()]


def _parent(name):
    return name.rpartition(" ")[0]


def _changes(old, new):
    yield from (f"is now {fact}" for fact in RESTRICTIONS if new.get(fact) and not old.get(fact))
    if "takes" in new:
        yield from _no_longer_taken(old.get("takes", {"any": {}}), new["takes"])
    for fact, was in old.items():
        now = new.get(fact)
        if fact == "gives":
            if "any" not in was and not {*(now or ["any"])} <= {*was}:
                yield f"gave {_text(was)}, and now gives {_text(now)}"
        elif fact == "values":
            yield from (f"no longer gives {_text(value)}" for value in was if now and value not in now)
        elif fact not in ("takes", *RESTRICTIONS) and (fact not in new or _text(was) != _text(now)):
            yield f"{fact} was {_text(was)}, and is now {_text(now) if fact in new else 'unset'}"


def _no_longer_taken(old, new):
    for type, was in old.items():
        wider = [each for each in (type, "number" if type == "integer" else type, "any") if each in new]
        if not wider:
            yield f"no longer takes {type}"
        elif not all(_is_no_tighter(bound, now, was) for bound, now in new[wider[0]].items()):
            yield f"took {type} {_text(was)}, and now only {_text(new[wider[0]])}"


def _is_no_tighter(bound, now, was):
    if bound in _LEAST:
        same = ("minimum", "exclusiveMinimum") if bound == "minimum" else (bound,)
        least = max(was.get(each, -math.inf) for each in same)
        return now <= least or (bound == "exclusiveMinimum" and now < was.get("minimum", -math.inf))
    if bound in _MOST:
        same = ("maximum", "exclusiveMaximum") if bound == "maximum" else (bound,)
        most = min(was.get(each, math.inf) for each in same)
        return now >= most or (bound == "exclusiveMaximum" and now > was.get("maximum", math.inf))
    if bound == "enum":
        return "enum" in was and all(value in now for value in was["enum"])
    if bound == "propertyNames":
        return all(_is_no_tighter(key, value, was.get(bound, {})) for key, value in now.items())
    if bound == "pattern" and now.startswith(f"{was.get(bound)}|"):
        return True
    return now == was.get(bound)  # nothing can tell whether any other pattern is looser


# JSON Schema


def of_schema(name, schema, document, *, sent, **facts):
    """The facts of a value and of all that is in it. `sent` is for what a user sends, as opposed to receives."""
    choices = _choices(schema, document)
    properties = {key: value for choice in choices for key, value in choice.get("properties", {}).items()}
    if "default" in schema:
        facts["default"] = _default(schema["default"], properties)
    if sent:
        facts["takes"] = {}
        for choice in choices:
            type, bounds = choice.get("type", "any"), _bounds(choice)
            facts["takes"][type] = _either(facts["takes"].get(type, bounds), bounds)
    else:
        facts["gives"] = sorted({choice.get("type", "any") for choice in choices})
        facts |= (
            {"values": values} if (values := [v for each in choices for v in _bounds(each).get("enum", ())]) else {}
        )
    found = {name: facts}
    for choice in choices if name.count(" ") < MAX_DEPTH else ():
        for key, value in choice.get("properties", {}).items():
            if key in choice.get("required", ()):
                more = {"required": True} if sent else {}
            else:  # a reply holds its defaults too, but OpenAPI leaves out a default of null
                filled = "default" in value or {"type": "null"} in value.get("anyOf", ())
                more = {} if sent or filled else {"may_be_absent": True}
            found |= of_schema(f"{name} {key}", value, document, sent=sent, **more)
        if choice.get("type") == "array":
            found |= of_schema(f"{name} []", choice.get("items", {}), document, sent=sent)
        for value in (choice.get("additionalProperties"), *choice.get("patternProperties", {}).values()):
            if isinstance(value, dict):
                found |= of_schema(f"{name} *", value, document, sent=sent)
    return found


def _choices(schema, document):
    """A union's members, with references followed, since a class's name is not promised."""
    own = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
    members = [member for key in ("anyOf", "oneOf", "allOf") for member in schema.get(key, ())]
    if "$ref" in schema:
        members = [document]
        for key in schema["$ref"].split("/")[1:]:
            members = [members[0][key]]
    return [choice | own for member in members for choice in _choices(member, document)] or [own]


def _bounds(choice):
    bounds = {bound: choice[bound] for bound in (*_LEAST, *_MOST, *_OTHER_BOUNDS) if bound in choice}
    bounds |= {bound: choice[key] for key, bound in _RENAMED.items() if key in choice}
    if "const" in choice:
        bounds["enum"] = [choice["const"]]
    if "patternProperties" in choice:
        bounds["keys"] = sorted(choice["patternProperties"])
    if choice.get("additionalProperties") is False:
        bounds["closed"] = True
    return bounds


def _either(one, other):
    shared = {bound: value for bound, value in one.items() if other.get(bound) == value}
    if "enum" in one and "enum" in other:
        shared["enum"] = [*dict.fromkeys(one["enum"] + other["enum"])]
    return shared


def _default(default, properties):
    """Less what its fields default to anyway, so that a new field does not change it."""
    if not (properties and isinstance(default, dict)):
        return default
    return {key: value for key, value in default.items() if value != properties.get(key, {}).get("default")}


# Values that no schema describes


def of_values(name, values, *, opaque=()):
    """The types that were seen, and those of the fields within, except within the fields that are `opaque`."""
    types = sorted({_TYPES[type(value)] for value in values if value is not None})  # null is as good as absent
    facts = {name: {"gives": types} if types else {}}
    objects = [value for value in values if isinstance(value, dict) and name.rpartition(" ")[2] not in opaque]
    for key in {key for each in objects for key in each}:
        facts |= of_values(f"{name} {key}", [each[key] for each in objects if key in each], opaque=opaque)
    if items := [item for value in values if isinstance(value, list) for item in value]:
        facts |= of_values(f"{name} []", items, opaque=opaque)
    return facts


# The record: one name a line. `{"like": other}` stands for all that is below the other name.


def as_text(facts):
    below = defaultdict(list)
    for name in sorted(facts, key=str.split):
        owner = name
        while owner := _parent(owner):
            below[owner].append(f"{name.removeprefix(owner)} {_text(facts[name])}")
    lines, first, skipped = [], {}, None
    for name in sorted(facts, key=str.split):
        if skipped and name.startswith(skipped):
            continue
        own = facts[name]
        if len(below[name]) > 3 and (like := first.setdefault(tuple(below[name]), name)) != name:
            own, skipped = own | {"like": like}, f"{name} "
        lines.append(f"{name} {_text(own)}\n" if own else f"{name}\n")
    return "".join(lines)


def from_text(text):
    facts = {}
    for line in text.splitlines():
        name, _, rest = line.partition(" {")
        facts[name] = json.loads("{" + rest) if rest else {}
        if like := facts[name].pop("like", None):
            facts |= {name + key.removeprefix(like): own for key, own in facts.items() if key.startswith(f"{like} ")}
    return facts


def _text(value):
    """1.0 is written as 1, since they are the same default."""
    plain = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(plain, sort_keys=True, ensure_ascii=False)
