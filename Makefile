# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
BENCH ?= benchmarks
PUFFERLIB := .venv/pufferlib
SEEDS ?= 0
SIDE_BY_SIDE := -n auto --maxprocesses 8 --dist loadgroup
CORE_TESTS := tests/*/ --ignore tests/vector/test_ray.py

.PHONY: demo test test-floors test-install lint docs bench train

demo: .venv/installed-mpe
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) $(PYTEST_ARGS)

# The tests that neither start Ray nor need the heavy env families, on the oldest dependencies
# that pyproject.toml allows. RLlib installs only beside those, so its tests run here alone.
test-floors: .venv-floors/installed
	.venv-floors/bin/python -m pytest $(SIDE_BY_SIDE) -m "not install and not newest" $(CORE_TESTS) $(PYTEST_ARGS)

# Installs the wheel, and the last commit from a git URL, in a new venv outside the checkout.
test-install: .venv/installed-dev
	$(BIN)/python -m pytest -m install tests/test_packaging.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# BENCH=benchmarks.collection runs one table.
bench: .venv/installed-dev $(PUFFERLIB)/installed
	PYTHONPATH=$(PUFFERLIB) $(BIN)/python -m $(BENCH)

train: .venv/installed-dev
	for seed in $(SEEDS); do \
		$(BIN)/python examples/mappo.py --env mpe2.simple_speaker_listener_v4 \
			--steps 200000 --seed $$seed --out runs/mappo-$$seed && \
		$(BIN)/python examples/self_play.py --seed $$seed --out runs/self-play-$$seed && \
		$(BIN)/python examples/vdn.py --seed $$seed --out runs/vdn-$$seed && \
		$(BIN)/python examples/recurrent.py --seed $$seed && \
		$(BIN)/python examples/recurrent.py --seed $$seed --no-memory && \
		$(BIN)/python examples/entities.py --seed $$seed || exit; \
	done
	$(BIN)/python examples/entities.py --seed 0 --task zombies
	$(BIN)/python examples/mappo.py --from vmas --env navigation --envs 100 \
		--steps 200000 --seed 0 --out runs/navigation

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra, so that pip runs again only when the requirements change.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) -e ".[$*]"
	touch $@

# In a folder of its own and without its requirements, so that it changes none of ours.
# If it can't be installed, the benchmarks run without it.
$(PUFFERLIB)/installed: | $(BIN)/python
	-$(PIP_INSTALL) --no-deps --upgrade --target $(PUFFERLIB) pufferlib-core==3.0.23 psutil==7.2.2 && touch $@

.venv-floors/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-floors
	sed -n '/^dependencies/,/^]/s/ *"\([a-z-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml \
		> .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --disable-pip-version-check \
		-c constraints.txt -c .venv-floors/floors.txt -e ".[test-floors]"
	touch $@
