import pytest

from outlast.api.resolver import Resolver


@pytest.mark.parametrize(
    "register",
    [
        lambda app: app.get("/v1/open"),
        lambda app: app.route("/v1/open", "POST"),
        lambda app: app.endpoint("GET /v1/open", None, None),
        lambda app: app.endpoint("GET /v1/open", "admin", None),
    ],
)
def test_a_route_that_declares_no_role_is_refused(register):
    with pytest.raises(TypeError, match="/v1/open declares no role"):
        register(Resolver())


def test_the_key_is_checked_before_the_request_is_validated(http):
    reply = http.post("/v1/runs", content=b"not json", headers={"authorization": ""})

    assert (reply.status_code, reply.json()["code"]) == (401, "missing_key")
