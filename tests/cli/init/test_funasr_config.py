import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.cli.init.funasr_config import translate_config
from accel_asr.models.funasr import config as configs
from tests.support import command, refused

pytestmark = pytest.mark.funasr

CONFIG = """\
model: FunASRNano
model_conf: {sos: 1}
llm_conf: {use_lora: true, lora_conf: {r: 4}}
init_param: old/model.pt.avg10
excludes: audio_adaptor.
scope_map: [module., None, encoder, audio_encoder]
freeze_param: audio_encoder,llm
enable_tf32: false
train_data_set_list: data/train.jsonl
valid_data_set_list: data/valid.jsonl
train_conf:
  max_epoch: 7
  accum_grad: 4
  grad_clip: 5
  use_fp16: true
  use_bf16: true
  log_interval: 2
  validate_interval: 2000
  save_checkpoint_interval: 4000
  keep_nbest_models: 20
  avg_nbest_model: 3
  avg_keep_nbest_models_type: loss
  effective_save_name_excludes: [llm.]
  use_deepspeed: true
  wandb_token: secret
optim: adamw
optim_conf: {lr: 2e-4, amsgrad: true}
scheduler: steplr
scheduler_conf: {step_size: 3}
Scheduler: warmuplr
dataset_conf:
  sos: ${model_conf.sos}
  batch_type: token
  batch_size: 6000
  data_split_num: 2
  num_workers: 3
  preprocessor_speech: SpeechPreprocessSpeedPerturb
  preprocessor_speech_conf: {speed_perturb: [0.9, 1.1]}
"""


def translated(text=CONFIG, *more, **how):
    Path("train.yaml").write_text(text, **how)
    Path("job.toml").unlink(missing_ok=True)
    return command("init", "train.yaml", *more).out, tomllib.loads(Path("job.toml").read_text())


def test_each_option_is_translated_or_listed():
    out, job = translated()
    assert job["data"] == {"train": "data/train.jsonl", "valid": "data/valid.jsonl"} | {
        "batch_seconds": 60,
        "slices": 2,
        "workers": 3,
    }
    assert job["model"] == {
        "family": "funasr",
        "pretrained": "train.yaml",
        "init_from": "old/model.pt.avg10",
        "init_exclude": ["audio_adaptor"],
        "init_rename": {"encoder": "audio_encoder"},
        "freeze": ["audio_encoder", "llm"],
        "lora": {"rank": 4, "alpha": 32, "dropout": 0.05, "layers": ["q_proj", "v_proj"]},
    }
    assert job["train"] == {"epochs": 7, "accumulate": 4, "precision": "bf16", "tf32": False} | {
        "log_every": 1,
        "valid_every": 500,
    }
    assert job["checkpoint"] == {
        "exclude": ["llm"],
        "every": 1000,
        "keep_best": 20,
        "average_best": 3,
        "metric": "loss",
    }
    assert (job["optim"]["lr"], job["optim"]["betas"], job["optim"]["clip_norm"]) == (2e-4, [0.9, 0.999], 5)
    assert job["augment"] == {"speeds": [0.9, 1.1]}
    listed = {line.split()[1] for line in out.splitlines() if line.startswith("#   ")}
    assert listed == {
        "train_conf.use_deepspeed",
        "train_conf.wandb_token",
        "optim_conf.amsgrad",
        "dataset_conf.sos",
    } | {
        "scheduler",
        "scheduler_conf.step_size",
        "Scheduler",
    }
    assert "secret" not in out


def test_a_models_key_that_the_job_overrules_is_translated_or_listed():
    out, job = translated(
        "model: FunASRNano\nmodel_conf: {}\nllm_conf: {activation_checkpoint: true, llm_dtype: bf16}\n"
    )
    assert job["train"]["gradient_checkpointing"] and '#   llm_conf.llm_dtype = "bf16"' in out


def test_a_config_as_windows_saves_it_gives_the_same_job():
    saved = "# My recipe\n\n" + CONFIG.replace("data/", "data\\") + "\n\n"
    assert translated(saved, encoding="utf-8-sig", newline="\r\n") == translated()


def test_the_model_and_the_data_may_come_from_elsewhere():
    out, job = translated("model: iic/SenseVoiceSmall\ntrain_conf: {max_epoch: 2}\n")
    assert (job["model"]["pretrained"], job["model"]["hub"]) == (
        "iic/SenseVoiceSmall",
        "ms",
    ) and "set data.train" in out
    Path("mine").mkdir()
    out, job = translated(CONFIG, "--pretrained", "mine", "--set", "data.train=all.jsonl")
    assert (job["model"]["pretrained"], job["data"]["train"]) == ("mine", "all.jsonl") and "#   model_conf.sos" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: A\n\tx: 1\n", "train.yaml:2: this is not valid YAML"),
        ("model: A\nmodel: B\n", "train.yaml:2"),
        ("model: !!python/object/apply:os.mkdir [made]\n", "train.yaml:1"),
        ("model: A\nseed: ${oc.env:HOME}\n", "train.yaml:2: a ${...} may only name another key"),
        ("model: ${gone}\n", "not a valid config"),
        ("- a\n", "not a config"),
        ("", "not a config"),
        ("a: " + "b" * 1_000_000, "over 1,000,000 bytes"),
        (CONFIG.replace("max_epoch: 7", "max_epoch: many"), "train_conf.max_epoch should be a valid integer"),
        (CONFIG.replace("max_epoch: 7", "max_epoch: 0"), "train.epochs should be greater than 0"),
    ],
    ids=range(10),
)
def test_a_bad_config_is_refused_with_its_place(text, message):
    Path("train.yaml").write_text(text)
    assert message in refused("init", "train.yaml") and sorted(Path().iterdir()) == [Path("train.yaml")]


NAMES = st.text("abcxyz_", min_size=4, max_size=6)


@given(
    st.dictionaries(
        st.tuples(st.sampled_from(["", "train_conf.", "optim_conf.", "dataset_conf."]), NAMES), st.integers()
    )
)
def test_no_unknown_option_is_dropped(options):
    config = {"model": "Paraformer", "model_conf": {}}
    for (section, name), value in options.items():
        configs.put(config, section + name, value)
    Path("any.yaml").write_text(yaml.safe_dump(config))
    listed = translate_config(Path("any.yaml").absolute()).untranslated
    assert sorted(listed) == sorted(f"{section}{name} = {value}" for (section, name), value in options.items())
