"""Jobs: runs that hold no conversation, and do their work in waves of child runs."""
