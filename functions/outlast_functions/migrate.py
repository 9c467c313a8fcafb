"""Runs in a deploy: migrates the database, then publishes the manifest."""

from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.api import store
from outlast.engine.database import Database
from outlast.engine.migrate import migrate
from outlast.loop.harness import Harness, manifest_of
from outlast.loop.loading import load_harness
from outlast_functions import runtime


def handle(database: Database, harness: Harness, operator_key: str | None) -> list[str]:
    applied = migrate(database)
    if operator_key:
        store.put_key(database, store.FIRST_KEY_ID, operator_key, "operator", "The first operator key")
    store.publish_manifest(database, manifest_of(harness))
    return applied


def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, Any]:
    return {"applied": handle(runtime.engine().database, load_harness(runtime.settings().app), None)}
