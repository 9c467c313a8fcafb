"""Manage API keys. An operator of one tenant sees and makes only that tenant's."""

from outlast import wire
from outlast.api import keys
from outlast.api.bodies import CreateKey
from outlast.api.paging import Limit, Name
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.runs import new_id


@app.endpoint("POST /v1/keys", "operator", wire.NewKey, status=201)
def create_key(wanted: CreateKey) -> Reply:
    """Make a key"""
    secret, tenant = keys.generate_key(), request.tenant(wanted.tenant)
    id, by = new_id("key"), request.key.id
    key = keys.put_key(request.engine.database, id, secret, wanted.role, wanted.name, tenant, by, wanted.groups)
    return reply(wire.NewKey(**key.model_dump(), key=secret), 201)


@app.endpoint("GET /v1/keys", "operator", wire.KeyPage)
def list_keys(cursor: Name = None, limit: Limit = 50) -> Reply:
    """List keys"""
    found = keys.list_keys(request.engine.database, request.key.tenant, cursor or "", limit + 1)
    return reply(wire.KeyPage(keys=found[:limit], next_cursor=found[limit - 1].id if len(found) > limit else None))


@app.endpoint("GET /v1/keys/self", "reader", wire.Key)
def get_own_key() -> Reply:
    """Learn this key's role and tenant"""
    return reply(request.key)


@app.endpoint("DELETE /v1/keys/<key_id>", "operator", wire.Key)
def revoke_key(key_id: str) -> Reply:
    """Revoke a key"""
    if key_id == request.key.id:
        raise Problem(409, "own_key", "A key cannot revoke itself, lest no operator be left. Use another.")
    key = keys.revoke_key(request.engine.database, key_id, request.key.tenant, request.key.id)
    if key is None:
        raise Problem(404, "key_not_found", f"There is no key {key_id}.")
    return reply(key)
