"""Migrates the job that a run of an earlier release stored, by filling in the keys that the release lacked.

A job is the TOML file that configures a run, and a run stores it with every key of its release. So a key that is
missing was added later. It gets the value that reproduces the earlier behaviour, which may differ from today's default.
No other code needs to know a job's age.
"""

from accel_asr.job.source import JobSource
from accel_asr.models.registry import find_row


def migrate(source: JobSource) -> JobSource:
    """Returns a copy of a stored job in which the missing keys are set."""
    earlier_values: dict[str, object] = {
        "decode.precision": "auto" if _had_half_precision_base(source) else "fp32",
        "data.allow_overlap": True,
        "data.find_speech": False,
        "checkpoint.base_weight": 0.0,
    }
    if source.table["data"].get("hold_out_by") == "recording":
        earlier_values["data.hold_out_order"] = "path"
    if source.table["model"].get("family") == "whisper":
        earlier_values["augment.no_speech_share"] = 0.0
    if source.table["model"].get("family") == "conformer":
        earlier_values["model.fast_dropout"] = False
        earlier_values["model.features"] = "hamming"
    return source.with_defaults(earlier_values)


def _had_half_precision_base(source: JobSource) -> bool:
    """Returns whether training held the frozen weights of a pretrained model (its base) in half precision.

    Before the key `decode.precision` existed, only such a model was decoded in half precision. A bf16 or fp16 run holds
    in that precision the frozen layers that its checkpoints leave out, so the exclusions show whether it had any.
    """
    family_row = find_row(source.table["model"].get("family"))
    if family_row is None or not family_row.is_pretrained:
        return False
    return _excludes_tensors(source) and source.table["train"].get("precision") != "fp32"


def _excludes_tensors(source: JobSource) -> bool:
    """Returns whether the job's checkpoints leave out any tensor. Only frozen tensors can be left out."""
    model = source.table["model"]
    patterns = source.table["checkpoint"].get("exclude")
    if patterns == ["auto"]:  # FunASR's default. It matches whatever is frozen, which may be nothing.
        return bool(model.get("freeze") or model.get("lora"))
    return bool(patterns)
