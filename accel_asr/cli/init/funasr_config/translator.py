"""Does the bookkeeping while a FunASR config is translated, so that none of its options is dropped silently.

An "option" is a setting of FunASR's config, and a "key" is a setting of a job. Both have dotted names.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from accel_asr.errors import UserError
from accel_asr.job.values import absolute
from accel_asr.models.funasr.config import is_model_key, leaves, read_config
from accel_asr.models.suggestions import CommentedKeys

_MAX_QUOTED_CHARACTERS = 60
_SECRET_OPTION = "wandb_token"  # a credential, whose value is never copied into the job file

_ENGINE = "the launcher chooses the engine (see `accel-asr configs`)"
_BATCHING = "sorting, batching and shuffling have no settings"
_TEXT_LIMIT = "text is limited only by what the model can align"
# Why common options have no equivalent, by the last part of their name.
_COMMON_REASONS = {
    **dict.fromkeys(["use_ddp", "use_fsdp", "use_deepspeed", "deepspeed_config", "backend", "device"], _ENGINE),
    **dict.fromkeys(["batch_sampler", "buffer_size", "sort_size", "shuffle", "batch_size_sample_max"], _BATCHING),
    **dict.fromkeys(["max_token_length", "min_token_length", "max_target_length", "min_target_length"], _TEXT_LIMIT),
    **dict.fromkeys(["dataset", "index_ds", "IndexDSJsonl", "dataloader"], "the manifest's format is detected"),
    "resume": "a run always continues",
    "retry": "unreadable audio is counted, never replaced",
    "output_dir": "a run needs a folder of its own",
    "disable_update": "nothing checks for updates",
    _SECRET_OPTION: "run `wandb login`; no token is written to a job",
    "total_steps": "the decay ends with the run",
    "grad_clip_type": "the 2-norm is clipped",
}


class Translator:
    """One config in the middle of its translation.

    Each step of the translation takes the options that it understands and puts keys in their place. The options that
    no step has taken are listed for the user at the end. Options that describe the network (`is_model_key`) are not
    listed and need not be taken, since the job's `model.pretrained` points to the config for them.

    Attributes:
        path: The config file.
        config: Its content, as nested dicts.
        options: All of its options by dotted name, whether taken or not.
        keys: The job's keys so far, each with its value and its comment.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = read_config(path)
        self.options = dict(leaves(self.config))
        self.keys: CommentedKeys = {}
        self._untranslated = {
            name: value for name, value in self.options.items() if value is not None and not is_model_key(name)
        }
        self._reasons: dict[str, str] = {}

    def put(self, key: str, value: Any, comment: str = "") -> None:
        """Sets a key of the job, unless the value is None or an empty list or dict."""
        if value not in (None, [], {}):
            self.keys[key] = (value, comment)

    def peek(self, option: str, default: Any = None) -> Any:
        """Returns the value of an option that has not been taken, without taking it."""
        return self._untranslated.get(option, default)

    def take(self, option: str, value_type: Any, default: Any = None) -> Any:
        """Marks an option as translated, and returns its value as that type. A missing option gives `default`."""
        if option not in self._untranslated:
            return default
        value = self._untranslated.pop(option)
        try:
            return TypeAdapter(value_type).validate_python(value)
        except ValidationError as error:
            # "Input should be a valid integer, unable to parse ..." gives "should be a valid integer".
            requirement = error.errors()[0]["msg"].removeprefix("Input ").partition(",")[0]
            quoted_value = json.dumps(value)[:_MAX_QUOTED_CHARACTERS]
            raise UserError(f"{self.path}: {option} {requirement}, not {quoted_value}.") from None

    def take_path(self, option: str) -> Path | None:
        """Takes an option that names a file, and returns its absolute path.

        FunASR starts a relative path at the folder that it runs in. If nothing is there, the config's folder is tried.
        """
        value = self.take(option, str)
        if value is None:
            return None
        value = value.replace("\\", "/")  # a backslash is read as Windows' separator
        in_current_folder = absolute(value)
        beside_config = absolute(value, self.path.parent)
        if not in_current_folder.exists() and beside_config.exists():
            return beside_config
        return in_current_folder

    def explain(self, option: str, reason: str) -> None:
        """Gives the reason that is shown if the option is listed as having no equivalent."""
        self._reasons[option] = reason

    def list_as_untranslated(self, option: str, reason: str) -> None:
        """Lists an option of the config as having no equivalent, even if it was taken or describes the network."""
        self._untranslated[option] = self.options[option]
        self.explain(option, reason)

    def format_untranslated(self) -> list[str]:
        """Returns a line for each option that has no equivalent: its name, its value, and any known reason."""
        lines = []
        for option, value in self._untranslated.items():
            short_name = option.rpartition(".")[2]
            shown_value = "..." if short_name == _SECRET_OPTION else json.dumps(value, ensure_ascii=False)
            line = f"{option} = {shown_value}"
            reason = self._reasons.get(option) or _COMMON_REASONS.get(short_name)
            lines.append(f"{line}: {reason}" if reason else line)
        return lines
