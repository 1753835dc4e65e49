"""Giving a stored job the keys that its release lacked, so that its run goes on as it began."""

from accel_asr.job.source import JobSource

_PRETRAINED_FAMILIES = ("whisper", "ctc", "speech-llm", "funasr")


def migrate(source: JobSource) -> JobSource:
    """A stored job lists every key of its release, so a key that it lacks is a newer one."""
    table = source.table
    # Before `decode.precision`, models were decoded in fp32, unless training held a frozen base in half precision.
    has_frozen_base = table["model"].get("family") in _PRETRAINED_FAMILIES and _excludes_tensors(source)
    was_half = has_frozen_base and table["train"].get("precision") != "fp32"
    table["decode"].setdefault("precision", "auto" if was_half else "fp32")
    table["data"].setdefault("allow_overlap", True)
    table["data"].setdefault("find_speech", False)
    if table["model"].get("family") == "whisper":
        table["augment"].setdefault("no_speech_share", 0.0)
    return source


def _excludes_tensors(source: JobSource) -> bool:
    """FunASR's models exclude "auto", which covers nothing unless a part is frozen."""
    model, excluded = source.table["model"], source.table["checkpoint"].get("exclude")
    if excluded == ["auto"]:
        return bool(model.get("freeze") or model.get("lora"))
    return bool(excluded)
