"""The agent loop: turns and rounds, policy, approvals, bounds and the loop guard."""
