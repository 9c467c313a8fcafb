"""An agent with one tool of each effect, which notes what really ran."""

from outlast import current_call
from tests.scripted import Script


class Shop(Script):
    def __init__(self, *replies, **refund_options):
        super().__init__(*replies)
        self.ran = []
        self.keys = []
        self.refund_options = refund_options

    def agent(self, name="support", **options):
        agent = super().agent(name, **options)

        @agent.tool_plain(metadata={"effect": "read_only"})
        def lookup(order: str = "A") -> str:
            self.ran.append(("lookup", order))
            return f"order {order}"

        @agent.tool_plain(**self.refund_options)
        def refund(amount: int) -> str:
            self.ran.append(("refund", amount))
            self.keys.append(current_call().key)
            return f"refunded {amount}"

        for name, effect in (("email", "external"), ("jot", "internal")):
            agent.tool_plain(name=name, metadata={"effect": effect})(self._noting(name))
        return agent

    def _noting(self, name):
        return lambda: self.ran.append((name,))
