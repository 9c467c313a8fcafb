"""Named agents, and what else outlasts a segment: follow-ups, heartbeats and delivery."""
