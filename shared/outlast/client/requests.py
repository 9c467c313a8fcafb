"""Every request that a client can make."""

from outlast.client.administration import Administration
from outlast.client.improving import Improving
from outlast.client.named_agents import NamedAgents
from outlast.client.runs import Runs


class Requests(Runs, Administration, NamedAgents, Improving):
    pass
