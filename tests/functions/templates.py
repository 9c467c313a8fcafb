"""Read a CloudFormation template, and judge a call by a role in it."""

import json
from fnmatch import fnmatchcase


class Template:
    def __init__(self, path):
        self.path = path
        self.resources = json.loads(path.read_text())["Resources"]

    def of_type(self, type):
        return {id: resource for id, resource in self.resources.items() if resource["Type"] == f"AWS::{type}"}

    def properties(self, type):
        return [resource.get("Properties", {}) for resource in self.of_type(type).values()]

    def function_id(self, name):
        [id] = (id for id in self.of_type("Lambda::Function") if id.startswith(f"Agents{name.title()}Function"))
        return id

    def function(self, name):
        return self.resources[self.function_id(name)]["Properties"]

    def grants(self, name):
        """Each action that the function's role allows, and on what, with references written as `<LogicalId>`."""
        role = {"Ref": self.function(name)["Role"]["Fn::GetAtt"][0]}
        policies = [policy for policy in self.properties("IAM::Policy") if role in policy["Roles"]]
        return {
            (action, flat(resource))
            for policy in policies
            for statement in policy["PolicyDocument"]["Statement"]
            for action in listed(statement["Action"])
            for resource in listed(statement["Resource"])
            if statement["Effect"] == "Allow"
        }

    def allows(self, name, action, resource):
        """`resource` is a pattern, since logical ids end in a hash."""
        return any(granted == action and fnmatchcase(on, resource) for granted, on in self.grants(name))


def listed(value):
    return value if isinstance(value, list) else [value]


def flat(value):
    match value:
        case {"Fn::Join": [separator, parts]}:
            return separator.join(map(flat, parts))
        case {"Fn::GetAtt": [id, _]} | {"Ref": id}:
            return f"<{id}>"
    return value
