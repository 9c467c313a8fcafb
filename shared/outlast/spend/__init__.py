"""What model calls cost: the ledger, budgets and the response cache."""
