"""CloudFormation's custom resources: migrate before the new code serves, and publish its manifest last."""

import json
from typing import Any
from urllib.request import Request, urlopen

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.api import keys
from outlast.aws.secrets import read_secret
from outlast.engine.database import Database
from outlast.engine.migrate import migrate
from outlast.loop.manifest import Manifest, publish_manifest
from outlast_functions import runtime

MAX_REASON_CHARS = 600  # the whole reply may be 4 KiB


class ActivityFailed(Exception):
    pass


def handle(database: Database, manifest: Manifest, operator_key: str) -> None:
    """Both steps at once, where there is no CloudFormation."""
    _prepare(database, operator_key)
    publish_manifest(database, manifest)


def handler(event: dict[str, Any], context: LambdaContext) -> None:
    reply = {name: event[name] for name in ("RequestId", "StackId", "LogicalResourceId")}
    reply |= {"PhysicalResourceId": event.get("PhysicalResourceId", event["LogicalResourceId"]), "Status": "SUCCESS"}
    try:
        if event["RequestType"] != "Delete":  # the data outlives the stack
            _run(event["ResourceProperties"])
    except Exception as error:
        reply |= {"Status": "FAILED", "Reason": f"{type(error).__name__}: {error}"[:MAX_REASON_CHARS]}
    # The URL was signed for no content type.
    urlopen(
        Request(event["ResponseURL"], json.dumps(reply).encode(), {"Content-Type": ""}, method="PUT"), timeout=30
    ).close()


def _run(properties: dict[str, str]) -> None:
    database = runtime.engine().database
    if function := properties.get("ActivityFunction"):
        publish_manifest(database, _ask_for_manifest(function))
    else:
        _prepare(database, read_secret(runtime.clients(), properties["OperatorKeySecret"]))


def _prepare(database: Database, operator_key: str) -> None:
    migrate(database)
    keys.put_key(database, keys.FIRST_KEY_ID, operator_key, "operator", "The first operator key", None, by="deploy")


def _ask_for_manifest(function: str) -> Manifest:
    """Only the activity function has the user's code, its role and its secrets."""
    reply = runtime.clients().functions.invoke(FunctionName=function, Payload=json.dumps({"describe": True}))
    body = json.load(reply["Payload"])
    if reply.get("FunctionError"):
        raise ActivityFailed(f"The activity function cannot start. {body.get('errorType')}: {body.get('errorMessage')}")
    return Manifest.model_validate(body)
