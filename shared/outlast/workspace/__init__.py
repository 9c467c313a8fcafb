"""Files that last across steps, and a sandbox to work on them."""
