"""What operators set for a kind of agent with no deploy: its policies and its overlays."""
