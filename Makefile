PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
CUDA ?= .venv-cuda
# The CUDA build of JAX is several gigabytes, so only machines with an NVIDIA GPU get it.
# CUDA 13 needs driver 580 and compute capability 7.5 on every GPU; otherwise CUDA 12 is used.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { gpus++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old++ } END { if (gpus) print old ? ",cuda" : ",cuda13" }')
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-docs test-wheel test-gpu-compile benchmark-gpu lint install install-torch constraints

demo: install
	$(BIN)/python main.py --config=configs/upsampling_rfa_fbs32.py

test: install
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

# Runs the commands and the code in the manual. test-wheel runs the tutorial on extending.
test-docs: install
	$(BIN)/python -m pytest -m manual --numprocesses=2 --ignore=tests/dct_flax/test_tutorial.py

# Installs both packages outside the checkout, under each of these interpreters.
WHEEL_PYTHONS ?= python3.14 python3.15
test-wheel: install
	for python in $(WHEEL_PYTHONS); do .ci/check_wheel $$python && .ci/check_reader $$python || exit; done

# Compiles the steps for eight H100s. It needs no GPU, but several gigabytes of CUDA's libraries.
test-gpu-compile: install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CUDA)
	$(BIN)/uv pip install --quiet --python $(CUDA) --constraint constraints.txt --editable '.[cuda13,test]'
	JAX_ENABLE_COMPILATION_CACHE=false XLA_FLAGS= $(CUDA)/bin/python -m pytest -m gpu_compile --quiet --capture=no tests/gpu

# Installs nothing, so that it runs offline. Without .venv it uses python3, as in a CUDA container.
benchmark-gpu:
	$(firstword $(wildcard $(BIN)/python) python3) -m benchmarks.networks --device=cuda --json=runs/benchmark-gpu.json $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

install-torch: install
	$(INSTALL) --editable '.[torch]'

# Records the versions in .venv, once the tests have passed on them. CUDA's libraries are left to
# JAX and PyTorch, which require different versions.
constraints:
	echo '# The tested versions, which `make` installs. Written by `make constraints`.' >constraints.txt
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip | grep -vE '^(nvidia|cuda|jax.cuda)' \
		| sed "s/^scikit-image==.*/&; python_version < '3.15'/" >>constraints.txt

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) --version >/dev/null 2>&1 || { echo '$(PYTHON) was not found. Install it, or pass its path: make PYTHON=PATH $(MAKECMDGOALS)' >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml input_pipeline/pyproject.toml constraints.txt
	$(INSTALL) --editable '.[dev$(CUDA_EXTRA)]'
	touch $@
