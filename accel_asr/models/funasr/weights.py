"""Reads the pretrained weights of a FunASR model."""

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr.origin import Origin
from accel_asr.models.weights.files import weight_files
from accel_asr.models.weights.pickles import read_pickle

_DEFAULT_LORA_ALPHA = 32  # FunASR's default


def read_weights(origin: Origin) -> dict[str, Tensor]:
    """Returns the model's weights by name, in fp32, with any LoRA adapters that FunASR trained merged in.

    Fun-ASR-Nano contains a language model, whose tensors are named `llm.*`. If its weights file, `model.pt`, has none
    of them, or only their LoRA adapters, they are read from the language model's own folder.
    """
    weights = read_pickle(origin.weights_path) if origin.weights_path else {}
    has_llm_weights = any(name.startswith("llm.") and ".lora_" not in name for name in weights)
    if not has_llm_weights:
        weights |= _read_llm_weights(origin)
    weights = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    _merge_adapters(weights, origin)
    return weights


def _read_llm_weights(origin: Origin) -> dict[str, Tensor]:
    """Returns the weights in the language model's folder under the prefix `llm.`, or none if there is no folder."""
    folder = origin.find_file("llm_conf.init_param_path")  # the config key that names that folder
    if folder is None:
        return {}
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            weights |= {f"llm.{name}": tensor for name, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise UserError(f"{path} is not a valid safetensors file ({error}).") from None
    return weights


def _merge_adapters(weights: dict[str, Tensor], origin: Origin) -> None:
    """Adds the product of each layer's `lora_A` and `lora_B` to its weight, and removes the two from `weights`."""
    uses_lora = config_utils.get(origin.config, "llm_conf.use_lora")
    alpha = config_utils.get(origin.config, "llm_conf.lora_conf.lora_alpha", _DEFAULT_LORA_ALPHA)
    adapted_layers = [name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")]
    for layer in adapted_layers:
        if not (uses_lora and f"{layer}.lora_B" in weights and f"{layer}.weight" in weights):
            raise UserError(
                f"{origin.weights_path} has an adapter for {layer}, which {origin.config_path} does not describe."
            )
        down = weights.pop(f"{layer}.lora_A")  # (rank, inputs)
        up = weights.pop(f"{layer}.lora_B")  # (outputs, rank)
        rank = len(down)
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + alpha / rank * up @ down
