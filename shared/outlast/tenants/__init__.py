"""What operators decide about tenants: limits, retention and erasure, and the log of who did what."""
