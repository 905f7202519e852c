VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-containers test-others check lint docs gpu-report

setup: $(READY)

$(READY): pyproject.toml setup.py tools/setup
	tools/setup $(VENV)
	touch $@

demo: setup
	$(BIN)/repairgym demo $(ARGS)

# The tests run as two halves, side by side. All that uses Docker is in the first, because some count its containers.
CONTAINER_TESTS := tests/sandbox tests/tasks tests/test_installed.py tests/test_released.py \
  $(patsubst %,tests/jobs/test_%.py,environments fix grade histories mining report report_page)

test: setup
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	@$(MAKE) --no-print-directory -j2 --keep-going test-containers test-others ARGS="-q -m 'not long'"; status=$$?; \
	echo 'Left out: the tests listed above as SKIPPED, and the long ones, which `make test ARGS="-m long"` runs.'; \
	exit $$status
endif

test-containers: setup
	$(BIN)/pytest $(CONTAINER_TESTS) $(ARGS)

test-others: setup
	$(BIN)/pytest $(addprefix --ignore ,$(CONTAINER_TESTS)) $(ARGS)

check: setup
	@$(MAKE) --no-print-directory -j2 --output-sync lint test ARGS="-q -m 'not slow and not docker and not vllm and not service'"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p repairgym

# It fails on a broken link or anchor.
docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

gpu-report: setup
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

bench-train: setup
	$(BIN)/python benchmarks/train.py $(REPAIRGYM_DATA)/humanevalpack/python $(ARGS)

bench-%: setup
	$(BIN)/python benchmarks/$*.py $(ARGS)

bench-executor: setup
	$(BIN)/python benchmarks/executor.py $(REPAIRGYM_DATA)/humanevalpack $(addprefix --image=,$(REPAIRGYM_TEST_IMAGE)) $(ARGS)

bench-repositories: setup
	$(BIN)/python benchmarks/repositories.py $(addprefix --image=,$(REPAIRGYM_TEST_IMAGE)) $(ARGS)

bench-sessions: setup
	$(BIN)/python benchmarks/sessions.py $(addprefix --image=,$(REPAIRGYM_TEST_IMAGE)) $(ARGS)
