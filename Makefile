BIN := .venv/bin
EXTRAS := deepspeed,demo,parquet,pretrained,ctranslate2,onnx,sherpa-onnx,funasr,rooms,wandb
# One missed target fails the whole, but does not keep the other scripts from running.
each = code=0; for name in $(1); do $(BIN)/python -m scripts.$$name || code=1; done; exit $$code

# Two test processes share the cores, so a thread that waits must not spin.
pytest_in = env OMP_WAIT_POLICY=passive $(1)/bin/pytest -n 2 --dist loadfile
PYTEST := $(call pytest_in,.venv)
# Runs a command on the simulated CUDA device. Where that is absent or cannot start, tests/gpu skips and says why.
SIMULATOR := ../shared/tools/fake_cuda/run
SIMULATED = $(shell $(SIMULATOR) $(BIN)/python -c "import torch" 2>/dev/null && echo $(SIMULATOR))

# Holds the environments of test-lowest and test-newest. Checkouts may share it.
VENVS ?= .venvs
# A version, which uv looks for and otherwise downloads, or the path of an interpreter.
LOWEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.15
CORE_TESTS := tests/job tests/data tests/scoring tests/utils tests/cli/check tests/cli/demo tests/cli/test_cli.py \
	tests/cli/test_configs.py tests/cli/test_diagnostics.py tests/cli/init/test_preflight.py \
	tests/test_dependencies.py tests/test_windows.py tests/scripts/test_slurm_cores.py \
	tests/engine/test_accelerate_private.py tests/engine/test_deepspeed_private.py \
	tests/models/pretrained/test_transformers_private.py tests/models/funasr/test_funasr_private.py \
	tests/models/pretrained/test_hub_downloads.py tests/models/funasr/test_modelscope_downloads.py \
	tests/models/weights/test_sharded_weights.py tests/models/test_ineffective_keys.py \
	tests/models/pretrained/test_stored_model.py tests/models/prompted tests/models/transducer tests/exporting/test_peft.py \
	tests/models/whisper/test_whisper.py tests/checkpoint/test_format.py tests/inference/matching \
	tests/reporting/test_trackers.py tests/reporting/test_resumed_trackers.py \
	tests/training/test_loop.py tests/training/resume/test_reading_changes.py tests/training/resume/test_scoring_changes.py \
	tests/training/resume/test_resume.py::test_stops_inside_an_epoch_and_at_its_end_change_no_bit \
	tests/engine/test_moving.py::test_one_run_goes_through_every_engine_in_mid_epoch
EXPORT_TESTS := tests/exporting/test_sherpa.py tests/exporting/test_int8.py tests/models/biasing \
	tests/exporting/test_export.py::test_a_lora_whisper_with_128_bins_loads_in_transformers_and_in_faster_whisper \
	'tests/models/test_every_family.py::test_it_learns_and_the_code_on_its_exports_card_gives_its_transcripts[conformer]'

.PHONY: install demo constraints test test-all test-lowest test-newest test-gpu test-models lint accuracy bench

install: .venv/with-kenlm

demo: .venv/with-demo
	$(BIN)/accel-asr demo

constraints:
	$(BIN)/python -m scripts.versions installed > constraints.txt

test: .venv/with-kenlm
	$(PYTEST) -m "not matrix" --ignore tests/gpu
	$(SIMULATED) $(PYTEST) -m "not matrix" tests/gpu

test-all: .venv/with-kenlm
	$(PYTEST) --ignore tests/gpu
	$(SIMULATED) $(PYTEST) tests/gpu
	$(BIN)/python -m scripts.crash_test
	$(MAKE) test-lowest test-newest

test-lowest: .venv/with-all | $(VENVS)/lowest/bin/python
	$(BIN)/python -m scripts.versions lowest > $(VENVS)/lowest/constraints.txt
	$(BIN)/uv pip install --quiet --exact --python $(VENVS)/lowest --constraints $(VENVS)/lowest/constraints.txt \
		--editable ".[$(EXTRAS),kenlm,test]"
	$(call pytest_in,$(VENVS)/lowest) -m "not matrix" $(CORE_TESTS) $(EXPORT_TESTS)

# The extras onnx, sherpa-onnx and demo need onnxruntime, which has no wheel for the newest Python yet.
test-newest: .venv/with-all | $(VENVS)/newest/bin/python
	$(BIN)/uv pip install --quiet --exact --python $(VENVS)/newest \
		--editable ".[deepspeed,parquet,pretrained,ctranslate2,funasr,wandb,test]"
	$(call pytest_in,$(VENVS)/newest) -m "not matrix" $(CORE_TESTS)

test-gpu: .venv/with-all
	$(BIN)/pytest tests/gpu --gpu

test-models: .venv/with-all | $(VENVS)/torchaudio
	$(if $(MODELS),,$(BIN)/python -m scripts.real_models.tutorial)
	$(BIN)/python -m scripts.real_models.check --torchaudio $(VENVS)/torchaudio $(MODELS)
	$(if $(filter parakeet-tdt,$(or $(MODELS),parakeet-tdt)),$(BIN)/python -m scripts.real_models.deploy parakeet-tdt)

lint: .venv/with-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: .venv/with-kenlm
	$(call each,accuracy quiet_whisper whisper_windows long_recordings biasing fine_tuning.carry_over \
		$(addprefix raw_data.,word_times align audit label))

bench: .venv/with-bench
	$(call each,benchmark bench_augment bench_save bench_data bench_transducer)

.venv/with-demo: setup.cfg constraints.txt
	scripts/install.sh demo
	@touch $@

.venv/with-bench: setup.cfg constraints.txt
	scripts/install.sh bench
	@touch $@

.venv/with-all: setup.cfg constraints.txt
	scripts/install.sh $(EXTRAS),dev
	@touch $@ .venv/with-demo

# kenlm is compiled from source, which takes a minute. As a target of its own, that can run beside `lint`.
.venv/with-kenlm: .venv/with-all
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt kenlm
	@touch $@

$(VENVS)/lowest/bin/python: | .venv/with-all
	$(BIN)/uv venv --clear --python $(LOWEST_PYTHON) $(VENVS)/lowest

# Only the reference of test-models gets torchaudio. It needs none of the compiled parts, which would need CUDA.
$(VENVS)/torchaudio: | .venv/with-all
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target $@ torchaudio
	rm -f $@/torchaudio/lib/*.so

$(VENVS)/newest/bin/python: | .venv/with-all
	$(BIN)/uv venv --clear --python $(NEWEST_PYTHON) $(VENVS)/newest
