# Each tested minor of Pydantic AI, with the newest pydantic-ai-harness that installs beside it.
# `TESTED` in bridge/support.py names the same minors.
PINS_2.81 := pydantic-ai-slim==2.81.0 pydantic-ai-harness==0.81.0
PINS_2.82 := pydantic-ai-slim==2.82.0 pydantic-ai-harness==0.36.0
PINS_2.84 := pydantic-ai-slim==2.84.0 pydantic-ai-harness==0.36.0
MINORS ?= $(sort $(patsubst PINS_%,%,$(filter PINS_%,$(.VARIABLES))))
PINNED_MINOR := $(shell sed -n 's/^pydantic-ai-slim==\([0-9]*\.[0-9]*\).*/\1/p' constraints.txt)
TESTS ?= tests/bridge

.PHONY: test-minors test-other-minors
.PRECIOUS: .venv/minors/%/.ready

test-minors: $(MINORS:%=test-minor-%)

# `make test` covers the one in constraints.txt.
test-other-minors: $(patsubst %,test-minor-%,$(filter-out $(PINNED_MINOR),$(MINORS)))

test-minor-%: .venv/minors/%/.ready
	.venv/minors/$*/bin/pytest $(PARALLEL) -m 'not slow' $(TESTS)

# Resolved as a user's would be, with no override, so this also shows that they install beside Outlast.
.venv/minors/%/.ready: pyproject.toml constraints.txt minors.mk | $(BIN)/uv
	$(if $(PINS_$*),,$(error minors.mk has no PINS_$*))
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	grep -Ev '^pydantic-(ai|graph|evals)' constraints.txt > $(@D)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraint $(@D)/constraints.txt \
		--editable '.[local,cdk,otel,sandbox]' --group dev $(PINS_$*)
	touch $@
