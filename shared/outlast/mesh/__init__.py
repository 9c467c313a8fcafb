"""Agents that hand work to each other: delegation, mandates, flow rules, durable peers and mesh budgets."""
