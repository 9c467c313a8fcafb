FIRST ?= 0
SEEDS ?= 10000
RUNS ?= 1000

.PHONY: soak

soak: .venv/.dev
	PYDANTIC_AI_NO_BANNER=1 $(BIN)/python -m tests.faults.soak --first $(FIRST) --seeds $(SEEDS) --runs $(RUNS)
