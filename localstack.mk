.PHONY: localstack

localstack: .venv/.dev .venv/.localstack
	scripts/with-localstack $(BIN)/pytest tests/local/test_endpoint.py

# This version runs without Docker or an account, but not on Python 3.11, or with the newest cbor2 or pyopenssl.
.venv/.localstack: localstack.mk | .venv/.dev
	$(BIN)/uv venv --quiet --clear --python 3.13 .venv/localstack
	$(BIN)/uv pip install --quiet --python .venv/localstack \
		'localstack-core[runtime]==2026.3.0' 'cbor2<5.9' 'pyopenssl<26.1' service-identity
	touch $@
