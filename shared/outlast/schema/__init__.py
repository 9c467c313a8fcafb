"""What the whole product stores: the migrations of its tables, and the upgrades of its JSON."""
