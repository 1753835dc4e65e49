BIN := .venv/bin

.PHONY: install demo test test-all test-gpu lint accuracy bench

install: .venv/with-all

demo: .venv/with-demo
	$(BIN)/accel-asr demo

test: .venv/with-all
	$(BIN)/pytest -n 2 --dist loadfile -m "not matrix"

test-all: .venv/with-all
	$(BIN)/pytest -n 2 --dist loadfile
	$(BIN)/python -m scripts.crash_test

test-gpu: .venv/with-all
	$(BIN)/pytest tests/gpu --gpu

lint: .venv/with-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: .venv/with-all
	$(BIN)/python -m scripts.accuracy
	$(BIN)/python -m scripts.whisper_windows
	$(BIN)/python -m scripts.long_recordings

bench: .venv/with-bench
	$(BIN)/python -m scripts.benchmark
	$(BIN)/python -m scripts.bench_save
	$(BIN)/python -m scripts.bench_data

.venv/with-demo: setup.cfg
	scripts/install.sh demo
	@touch $@

.venv/with-bench: setup.cfg
	scripts/install.sh bench
	@touch $@

.venv/with-all: setup.cfg
	scripts/install.sh deepspeed,demo,parquet,pretrained,ctranslate2,onnx,funasr,wandb,dev
	@touch $@ .venv/with-demo
