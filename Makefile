# Each target first makes its environment from the lock file. Only Python 3.11+ is needed.
PYTHON ?= python3
UV := .venv-uv/bin/uv
RUN := $(UV) run --locked --compile-bytecode --python $(PYTHON)

.PHONY: demo test integration lint benchmarks

demo: $(UV)
	$(RUN) --no-dev --extra dashboard outcore demo

test: $(UV)
	$(RUN) pytest --numprocesses 2 --dist loadfile $(ARGS)

integration: $(UV)
	$(RUN) pytest --numprocesses 2 --dist loadfile -m integration $(ARGS)

lint: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

benchmarks: $(UV)
	$(RUN) --no-dev --group peers --extra metis python benchmarks/compare.py $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
