"""Better agents: overlays in a run, evaluation on recorded runs, probes, and refinement."""
