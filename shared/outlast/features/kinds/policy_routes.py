"""Read and set a kind's sampling policy and refine policy."""

from collections.abc import Callable
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query
from pydantic import ValidationError

from outlast.api.admission import deployed_kind
from outlast.api.problems import Problem, Reply, invalid, reply
from outlast.api.resolver import app, request
from outlast.engine.workflow import Json
from outlast.features.kinds.policies import SQL, KindPolicy, RefinePolicy, SamplingPolicy, Stale
from outlast.loop.limits import Count
from outlast.wire.kinds import Policy

Revision = Annotated[int | None, Query(ge=0, le=2**31 - 1)]


class ChangeRefinePolicy(RefinePolicy):
    expected_revision: Count | None = None


@app.endpoint("GET /v1/kinds/<kind>/sampling-policy", "operator", Policy, all_tenants=True)
def get_sampling_policy(kind: str) -> Reply:
    """Read a kind's sampling policy, and its newest changes"""
    return _shown(SamplingPolicy, kind)


@app.endpoint("PUT /v1/kinds/<kind>/sampling-policy", "operator", Policy, all_tenants=True)
def set_sampling_policy(kind: str, policy: SamplingPolicy) -> Reply:
    """Replace a kind's sampling policy"""
    return _write(SamplingPolicy, kind, None, lambda old: policy.model_dump())


@app.endpoint("DELETE /v1/kinds/<kind>/sampling-policy", "operator", Policy, all_tenants=True)
def reset_sampling_policy(kind: str) -> Reply:
    """Put a kind's sampling policy back to the defaults"""
    return _write(SamplingPolicy, kind, None, lambda old: {})


@app.endpoint("GET /v1/kinds/<kind>/refine-policy", "operator", Policy, all_tenants=True)
def get_refine_policy(kind: str) -> Reply:
    """Read a kind's refine policy, and its newest changes"""
    return _shown(RefinePolicy, kind)


@app.endpoint("PATCH /v1/kinds/<kind>/refine-policy", "operator", Policy, all_tenants=True)
def change_refine_policy(kind: str, change: ChangeRefinePolicy) -> Reply:
    """Change the keys that are given"""

    def merged(old: Json) -> Json:
        given = change.model_dump(exclude_unset=True, exclude={"expected_revision"})
        return old | {key: old.get(key, {}) | new if isinstance(new, dict) else new for key, new in given.items()}

    return _write(RefinePolicy, kind, change.expected_revision, merged)


@app.endpoint("DELETE /v1/kinds/<kind>/refine-policy", "operator", Policy, all_tenants=True)
def reset_refine_policy(kind: str, expected_revision: Revision = None) -> Reply:
    """Put a kind's refine policy back to the defaults"""
    return _write(RefinePolicy, kind, expected_revision, lambda old: {})


def _write(which: type[KindPolicy], kind: str, expected: int | None, edit: Callable[[Json], Json]) -> Reply:
    deployed_kind(kind)
    try:
        which.write(request.engine.database, kind, request.key.id, expected, edit)
    except Stale as error:
        raise Problem(409, "stale_revision", str(error)) from None
    except ValidationError as error:
        raise invalid(error.errors()) from None
    return _shown(which, kind)


def _shown(which: type[KindPolicy], kind: str) -> Reply:
    deployed_kind(kind)
    policy, revision = which.of_kind(request.engine.database, kind)
    history = request.engine.database.all(SQL["history"], kind=kind, actions=[f"{which.NAME}_policy_set"])
    return reply(
        Policy.model_validate(
            {"kind": kind, "revision": revision, "policy": policy.model_dump(mode="json"), "history": history}
        )
    )
