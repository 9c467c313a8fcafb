"""Durable runs on Postgres: history, leased tasks, waits and timers. Knows nothing of agents."""
