"""A FunASR model's pretrained weights, in fp32 and with no adapters."""

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.origin import Origin
from accel_asr.models.weights.files import weight_files
from accel_asr.models.weights.pickles import read_pickle


def read_weights(origin: Origin) -> dict[str, Tensor]:
    """Where they lack a language model, it comes from its own folder, if that has one."""
    found = read_pickle(origin.weights) if origin.weights else {}
    if not any(name.startswith("llm.") and ".lora_" not in name for name in found):
        folder = origin.path_of("llm_conf.init_param_path")
        for path in weight_files(folder) if folder else ():
            try:
                found |= {f"llm.{name}": tensor for name, tensor in load_file(path).items()}
            except SafetensorError as error:
                raise UserError(f"{path} is not a sound safetensors file ({error}).") from None
    found = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in found.items()}
    alpha = configs.get(origin.config, "llm_conf.lora_conf.lora_alpha", 32)
    for layer in [name.removesuffix(".lora_A") for name in found if name.endswith(".lora_A")]:
        if not (
            configs.get(origin.config, "llm_conf.use_lora") and {f"{layer}.lora_B", f"{layer}.weight"} <= set(found)
        ):
            raise UserError(f"{origin.weights} has an adapter for {layer}, which {origin.file} does not describe.")
        down, up = found.pop(f"{layer}.lora_A"), found.pop(f"{layer}.lora_B")
        found[f"{layer}.weight"] = found[f"{layer}.weight"] + alpha / len(down) * up @ down
    return found
