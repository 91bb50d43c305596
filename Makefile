# Each target sets up what it needs: uv, then Python 3.12 and the pinned dependencies in .venv.
PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist worksteal -rs

.PHONY: install demo lint test test-all test-faults test-gpu test-gpu-layouts test-scorers test-te test-transformers4 test-trl bench pins

install: .venv/.installed

demo: install
	$(BIN)/vlmkit train recipe=demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/python $(PYTEST) -m "not exhaustive and not gpu and not te and not transformers4" $(ARGS)

test-all: install .venv-transformers4/.installed .venv-scorers/.installed .venv-trl/.installed
	$(BIN)/python $(PYTEST) -m "not gpu and not te" $(ARGS)

# Kills a rank or a launcher at 30 random moments. VLMKIT_FAULT_SEED picks others.
test-faults: install
	$(BIN)/python -m pytest -m exhaustive tests/launch/test_faults.py $(ARGS)

# The acceptance run, on one card. ARGS=--cpu rehearses it.
test-gpu: install
	$(BIN)/python -m tests.acceptance $(ARGS)

test-gpu-layouts: install
	$(BIN)/python -m pytest -rs -m gpu $(ARGS)

test-scorers: install .venv-scorers/.installed
	$(BIN)/python -m pytest -rs tests/scoring/test_scorers.py tests/scoring/test_against_peers.py $(ARGS)

test-te: .venv-te/.installed
	.venv-te/bin/python -m pytest -rs -m te $(ARGS)

test-transformers4: install .venv-transformers4/.installed
	$(BIN)/python $(PYTEST) -m transformers4 $(ARGS)

test-trl: install .venv-trl/.installed
	$(BIN)/python -m pytest -rs tests/objectives/test_against_trl.py $(ARGS)

bench: install .venv-swift/.installed .venv-trl/.installed
	$(BIN)/python -m benchmarks.speed --swift .venv-swift/bin/python --trl .venv-trl/bin/python $(ARGS)

# Keeps the versions that are pinned already; ARGS=--upgrade moves them.
pins: $(UV)
	$(UV) pip compile --quiet --no-header --no-annotate --extra dev pyproject.toml --output-file requirements/dev.txt $(ARGS)
	$(UV) pip compile --quiet --no-header --no-annotate requirements/swift.in --output-file requirements/swift.txt $(ARGS)

# Debian's python3 comes without venv's pip, so fall back on the system's.
$(UV):
	$(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv || $(PYTHON) -m pip install --quiet --upgrade --target .uv uv

define make_environment
	$(UV) venv --quiet --allow-existing $(@D)
	$(UV) pip sync --quiet --compile-bytecode --python $(@D) requirements/dev.txt
	$(UV) pip install --quiet --no-deps --python $(@D) --editable .
endef

.venv/.installed: pyproject.toml requirements/dev.txt | $(UV)
	$(make_environment)
	touch $@

.venv-te/.installed: pyproject.toml requirements/dev.txt requirements/te.txt tools/install-te | $(UV)
	$(make_environment)
	tools/install-te $(UV) $(@D)
	touch $@

# They find torch and the rest in .venv, through a .pth file.
.venv-transformers4/.installed .venv-trl/.installed: .venv-%/.installed: requirements/%.txt | .venv/.installed
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip sync --quiet --python $(@D) $<
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' > $$(echo $(@D)/lib/*/site-packages)/dev.pth
	touch $@

.venv-scorers/.installed: requirements/scorers.txt | .venv/.installed
	$(UV) pip install --quiet --no-deps --python $(BIN)/python --target $(@D) --requirement $<
	touch $@

.venv-swift/.installed: requirements/swift.txt | $(UV)
	$(UV) venv --quiet --allow-existing $(@D)
	$(UV) pip sync --quiet --compile-bytecode --python $(@D) requirements/swift.txt
	touch $@
