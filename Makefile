VENV ?= .venv
BIN := $(VENV)/bin
# uv supplies the interpreter that .python-version names. Without one on PATH, pip installs it.
LOCAL_UV := build/uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
# Where PYTHONDONTWRITEBYTECODE is set, each process would otherwise compile torch anew.
INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e
API_MODULES := attn_env attn_env.data.wrappers attn_env.models attn_env.parts attn_env.patterns \
	attn_env.report.figures attn_env.measures attn_env.evaluation.schema attn_env.features.gaze \
	attn_env.env.gymnasium_envs agents mixture mixture.pictures

.PHONY: install train test lint api

install: $(VENV)/.installed

train: $(VENV)/.installed
	$(BIN)/python scripts/train_agent.py --env MazeAttn-v0 $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: $(VENV)/.installed-dev
	$(BIN)/pdoc --docformat restructuredtext --output-directory build/api $(API_MODULES)

$(LOCAL_UV):
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --seed $(VENV)

# PyTorch's own index has the build without CUDA. A network that only mirrors PyPI cannot reach it.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) . --torch-backend auto || { echo "Installing PyPI's torch instead."; $(INSTALL) .; }
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) ".[dev]"
	touch $@
