"""The FunASR models that can be trained. Each has an `Architecture` subclass, and a line in `ARCHITECTURES`."""

from accel_asr.errors import UserError
from accel_asr.models.funasr import library
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.architectures.conformer import Conformer
from accel_asr.models.funasr.architectures.nano import Nano
from accel_asr.models.funasr.architectures.paraformer import Paraformer
from accel_asr.models.funasr.architectures.sensevoice import SenseVoice
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.origin import SEACO_REFUSAL
from accel_asr.utils.text import format_list

# The keys are the names of FunASR's model classes, as in a config's `model` key. The last five differ in their layers,
# but all have a CTC head and an attention decoder, so one `Architecture` serves them.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "Paraformer": Paraformer,
    "SenseVoiceSmall": SenseVoice,
    "FunASRNano": Nano,
    "Conformer": Conformer,
    "Transformer": Conformer,
    "Branchformer": Conformer,
    "EBranchformer": Conformer,
    "SANM": Conformer,
}


def find_architecture(config: Config, place: str) -> type[Architecture]:
    """Returns the architecture for the config's `model` key. `place` names the config in an error message."""
    name = config.get("model")
    if name is None:
        raise UserError(f'{place}: this has no "model" key, such as "model: Paraformer".')
    if name == "SeacoParaformer":  # a Paraformer with extra layers that favour a user's hotwords
        raise UserError(f"{place}: this {SEACO_REFUSAL}")
    # A class from a user's model.py counts as the nearest of FunASR's classes that it derives from. FunASR's own
    # subclasses, such as ParaformerStreaming, do not count as their parents, because they take other inputs.
    model_class = library.find_class("model", name, place)
    # Every model derives from torch's `Module`, so the search finds a class even if none is FunASR's.
    library_class = next(base for base in model_class.__mro__ if base.__module__.startswith(("funasr.", "torch.")))
    # The config's own name is tried second. It matches, for example, a model.py that defines a supported model anew.
    for class_name in (library_class.__name__, name):
        if class_name in ARCHITECTURES:
            return ARCHITECTURES[class_name]
    raise UserError(f"{place}: the model is {name}, but those that train are {format_list(ARCHITECTURES, 12)}.")
