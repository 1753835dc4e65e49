"""The `conformer` family: this project's own Conformer encoder, with a CTC head and an attention decoder."""

from accel_asr.models.conformer.encoder import Encoder
from accel_asr.models.conformer.options import ConformerOptions

__all__ = ["ConformerOptions", "Encoder"]
