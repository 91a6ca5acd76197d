# Each target first makes its environment from the lock file. Only Python 3.11+ is needed.
PYTHON ?= python3
UV := .venv-uv/bin/uv
TORCH := .venv-torch
RUN := $(UV) run --locked --compile-bytecode --python $(PYTHON)

.PHONY: demo test integration oldest lint benchmarks figures

demo: $(UV)
	$(RUN) --no-dev --extra dashboard outcore demo

test: $(UV)
	$(RUN) pytest --numprocesses 2 --dist loadfile $(ARGS)

integration: $(UV) $(TORCH)/installed
	tests/sites/install.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH:/usr/sbin" OUTCORE_TORCH_PYTHON="$(CURDIR)/$(TORCH)/bin/python" \
	$(RUN) --group integration pytest --numprocesses 2 --dist loadfile -m integration $(ARGS)

# Each dependency is at its lower bound. The tests' own tools are as new as that allows.
oldest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-oldest
	$(UV) pip compile --quiet --python .venv-oldest --resolution lowest-direct --all-extras \
		--no-deps --output-file .venv-oldest/bounds.txt pyproject.toml
	$(UV) pip install --quiet --compile-bytecode --python .venv-oldest --editable . --group dev \
		--constraints .venv-oldest/bounds.txt
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

benchmarks: $(UV)
	$(RUN) --no-dev --group peers --extra metis python benchmarks/compare.py $(ARGS)

figures: $(UV)
	$(RUN) --no-dev --group peers --extra metis python benchmarks/publish.py $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# This environment loads quantized models. It is made once, and by pip, whose settings can then
# choose PyTorch's CPU build: the lock file would choose several GB of CUDA on Linux.
$(TORCH)/installed: tests/api/quantized/requirements.txt
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet --requirement $<
	touch $@
