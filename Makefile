PYTHON ?= python3
NET ?= 7
BIN := .venv/bin
READY := .venv/ready
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal

# The tests start hundreds of Python processes. Without stored bytecode, each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: report test exports wheel lint sanitize

# make report NET=13 ARGS="--n 4096 --batch 4096"
report: $(READY)
	$(BIN)/python -m handgrad report $(NET) $(ARGS)

# The quick tests. ARGS="-m ''" adds those of `exports` and `wheel`, and ARGS="-m gpu" runs all that need a GPU.
test: $(READY)
	$(PYTEST) $(ARGS)

# The slow tests: every export, the C++ kernels in other builds, a Ray cluster. .ci/run lists the tools that they need.
exports: $(READY)
	$(PYTEST) -m exhaustive $(ARGS)

# Builds the wheel from the source distribution, installs it outside the checkout, and runs the report from it.
wheel: $(READY)
	$(BIN)/python -m pytest -q -m wheel $(ARGS)

lint: $(READY)
	$(BIN)/python -m pip install -q -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	find native_cpp tests -type f \( -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) ! -name nn_tensor.cu | xargs $(BIN)/clang-format -n -Werror

# Needs a GPU and the CUDA toolkit. Without PyTorch's cache every tensor is an allocation whose edges are watched.
sanitize: $(READY)
	for tool in memcheck racecheck synccheck initcheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python tests/exercise_wmma.py || exit 1; \
	done

$(READY): pyproject.toml scripts/make_environment.py
	$(PYTHON) scripts/make_environment.py .venv
	touch $@
