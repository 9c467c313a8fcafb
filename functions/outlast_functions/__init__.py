"""Lambda handlers. Each `handler` is for Lambda; each `handle` takes its parts, for tests and `outlast dev`."""
