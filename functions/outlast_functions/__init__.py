"""Lambda handlers. Each `handler` is for Lambda; each `handle` takes its parts, for tests and `outlast dev`."""

import gc

# Imports make many objects and little garbage, and most of a step's are freed before this many have gathered.
gc.set_threshold(20_000)
