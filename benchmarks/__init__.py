"""`make bench`: Outlast beside its peers, in one run on one Postgres."""
