"""Estimates the memory that a new job needs, and adds gradient checkpointing or LoRA if it would not fit the device.

No weights are loaded. The model is built without them, and one forward pass on a short utterance gives the size of
its activations. `train` makes the real test, with the largest micro-batches.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from rich.filesize import decimal
from torch import nn

from accel_asr.cli.init.preflight import PreflightResult
from accel_asr.cli.init.request import InitRequest
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine import memory
from accel_asr.engine.devices import HALF_TYPES, choose_device_type, fastest_precision, has_fast_cpu_bf16
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.builtin import BuiltinFamily, LateSuggestions
from accel_asr.models.family import Family
from accel_asr.models.resolution import family_of, resolve_job
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.models.weights.tensors import castable_to_half
from accel_asr.training.optimizer import state_tensors_per_parameter
from accel_asr.training.setup.model import build_and_freeze

logger = logging.getLogger(__name__)

_LORA = "model.lora"
_CHECKPOINTING = "train.gradient_checkpointing"
_LORA_RANK = 16
_PROBE_SECONDS = 3.0  # the forward pass runs on the utterance that is nearest to this length
_AUTO_BATCH_SECONDS = 30.0  # the least that `data.batch_seconds = "auto"` should find room for

# The rest are rules of thumb.
_USABLE_SHARE = 0.9  # of the device's memory
_PROCESS_BYTES = 1e9  # for Python and its libraries on a CPU, or for CUDA's context on a GPU
_PEAK_FACTOR = 1.5  # a step's peak over the activations that it saves, for temporary tensors and fragmentation
_HALF_ACTIVATION_SHARE = 0.6  # under autocast, the inputs of normalisation layers stay in fp32
_BLOCK_INPUT_SHARE = 0.1  # of the activations: what gradient checkpointing keeps, besides one block's


@dataclass(frozen=True)
class Device:
    """The device that the job will train on."""

    name: str  # as in "this GPU"
    total_bytes: int
    is_half_precision: bool

    @classmethod
    def of(cls, job: Job) -> "Device | None":
        """Returns None if the job names a device that this machine lacks."""
        wanted = job.train.device
        device = torch.device("cpu" if wanted in ("cpu", "mps") else choose_device_type("auto"))
        if wanted == "cuda" and device.type != "cuda":
            return None
        precision: str = job.train.precision
        if precision == "auto":
            precision = fastest_precision(device, has_fast_cpu_bf16())
        name = "this GPU" if device.type == "cuda" else "this machine"
        return cls(name, memory.total_bytes(device), precision in HALF_TYPES)


def plan_memory(keys: CommentedKeys, preflight: PreflightResult, request: InitRequest) -> LateSuggestions:
    """Returns a note with the estimate, and the keys that make the job fit. Keys that the user has set are kept."""
    family = preflight.family
    if not (isinstance(family, BuiltinFamily) and family.builds_without_weights):
        return LateSuggestions({}, [])
    corpus = preflight.selection.train
    device = Device.of(preflight.job)
    if device is None:
        needed = decimal(estimate_bytes(preflight.job, family, corpus, is_half_precision=True))
        return LateSuggestions({}, [f"Memory: about {needed} on one GPU. With less, set {_CHECKPOINTING} or {_LORA}."])

    first_bytes = estimate_bytes(preflight.job, family, corpus, device.is_half_precision)
    limit = device.total_bytes * _USABLE_SHARE
    available = f"{device.name} has {decimal(device.total_bytes)}"
    if first_bytes <= limit:
        return LateSuggestions({}, [f"Memory: about {decimal(first_bytes)} to train, and {available}."])

    comment = f"without it, training takes about {decimal(first_bytes)}, and {available}"
    best_keys: CommentedKeys = {}
    best_bytes = first_bytes
    for savings in _ways_to_save(request):
        added = {key: (value, comment) for key, value in savings.items()}
        try:
            job = resolve_job(request.job_source(keys | added))
            family = family_of(job)
            family.restore(preflight.assets)
            needed_bytes = estimate_bytes(job, family, corpus, device.is_half_precision)
        except UserError as error:  # as when model.freeze leaves nothing for LoRA to adapt
            logger.debug("The job cannot take %s: %s", savings, error)
            continue
        if needed_bytes < best_bytes:
            best_keys = added
            best_bytes = needed_bytes
        if best_bytes <= limit:
            break
    note = f"Memory: about {decimal(first_bytes)} to train, but {available}."
    if best_keys:
        note += f" So the job sets {' and '.join(best_keys)}, and takes about {decimal(best_bytes)}."
    if best_bytes > limit:
        note += " It may not fit. Lower data.batch_seconds, or share the model between GPUs with FSDP or DeepSpeed."
    return LateSuggestions(best_keys, [note])


def _ways_to_save(request: InitRequest) -> Iterator[dict[str, object]]:
    """Yields the keys to try, in order. Gradient checkpointing comes first, since it does not change the result."""
    checkpointing: dict[str, object] = {_CHECKPOINTING: True}
    lora: dict[str, object] = {_LORA: {"rank": _LORA_RANK}}
    may_checkpoint = not request.is_overridden(_CHECKPOINTING)
    may_use_lora = not request.is_overridden(_LORA)
    if may_checkpoint:
        yield checkpointing
    if may_use_lora:
        yield lora
    if may_checkpoint and may_use_lora:
        yield lora | checkpointing


def estimate_bytes(job: Job, family: Family, corpus: Corpus, is_half_precision: bool) -> int:
    """Returns the memory that training takes on one device. `corpus` holds the rows that it trains on."""
    model, frozen = build_and_freeze(job, family)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    trained_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    copies = 1.0 + state_tensors_per_parameter(job.optim)  # the gradient, and the optimizer's state
    activation_bytes = _activation_bytes(job, family, model, corpus)
    if job.train.gradient_checkpointing:
        activation_bytes *= min(1.0, _BLOCK_INPUT_SHARE + 1 / max(len(family.blocks(model)), 1))
    if is_half_precision:
        activation_bytes *= _HALF_ACTIVATION_SHARE
        weight_bytes -= sum(model.get_parameter(name).nbytes for name in castable_to_half(model, frozen)) // 2
        copies += 0 if job.train.gradient_checkpointing else 0.5  # the trained weights have half-precision copies
    return int(_PROCESS_BYTES + weight_bytes + copies * trained_bytes + _PEAK_FACTOR * activation_bytes)


def _activation_bytes(job: Job, family: Family, model: nn.Module, corpus: Corpus) -> float:
    """Returns what the largest micro-batch saves for the backward pass, in fp32. It is scaled up from one utterance."""
    row = int(np.abs(corpus.seconds - _PROBE_SECONDS).argmin())
    longest_seconds = min(float(corpus.seconds.max()), job.data.max_seconds, family.most_seconds)
    probe_seconds = min(float(corpus.seconds[row]), longest_seconds)
    silence = np.zeros(round(probe_seconds * family.sample_rate), np.float32)
    inputs = family.collate_largest([corpus.utterances[row]], [silence])
    probe_bytes = memory.activation_bytes(lambda: model(**inputs), model.parameters())

    row_seconds = max(longest_seconds, family.least_seconds)
    if job.data.batch_size:
        batch_seconds = job.data.batch_size * row_seconds
    else:
        batch_seconds = max(job.data.budget_seconds or _AUTO_BATCH_SECONDS, row_seconds)
    return probe_bytes * batch_seconds / max(probe_seconds, family.least_seconds)
