"""A client of the HTTP API."""

from outlast.client.administration import Administration
from outlast.client.improving import Improving
from outlast.client.named_agents import NamedAgents
from outlast.client.runs import Runs


class Client(Runs, Administration, NamedAgents, Improving):
    """`url`, `api_key` and `authorizer` default to `OUTLAST_URL`, `OUTLAST_API_KEY` and `OUTLAST_AUTHORIZER`.

    `authorizer` gets requests past one in API Gateway: a JWT, or "iam" to sign them with your AWS credentials.
    """
