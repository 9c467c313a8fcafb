"""Better answers: scores, draws, best-of-N, rejection sampling and the answer check."""
