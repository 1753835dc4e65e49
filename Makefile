BIN := .venv/bin
# One missed target fails the whole, but does not keep the other scripts from running.
each = code=0; for name in $(1); do $(BIN)/python -m scripts.$$name || code=1; done; exit $$code

# Two test processes share the cores, so a thread that waits must not spin.
PYTEST := env OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile
# Runs a command on the simulated CUDA device. Where that is absent or cannot start, tests/gpu skips and says why.
SIMULATOR := ../shared/tools/fake_cuda/run
SIMULATED = $(shell $(SIMULATOR) $(BIN)/python -c "import torch" 2>/dev/null && echo $(SIMULATOR))

.PHONY: install demo test test-all test-gpu lint accuracy bench

install: .venv/with-all

demo: .venv/with-demo
	$(BIN)/accel-asr demo

test: .venv/with-all
	$(PYTEST) -m "not matrix" --ignore tests/gpu
	$(SIMULATED) $(PYTEST) -m "not matrix" tests/gpu

test-all: .venv/with-all
	$(PYTEST) --ignore tests/gpu
	$(SIMULATED) $(PYTEST) tests/gpu
	$(BIN)/python -m scripts.crash_test

test-gpu: .venv/with-all
	$(BIN)/pytest tests/gpu --gpu

lint: .venv/with-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: .venv/with-all
	$(call each,accuracy quiet_whisper whisper_windows long_recordings)

bench: .venv/with-bench
	$(call each,benchmark bench_save bench_data)

.venv/with-demo: setup.cfg
	scripts/install.sh demo
	@touch $@

.venv/with-bench: setup.cfg
	scripts/install.sh bench
	@touch $@

.venv/with-all: setup.cfg
	scripts/install.sh deepspeed,demo,parquet,pretrained,ctranslate2,onnx,funasr,wandb,dev
	@touch $@ .venv/with-demo
