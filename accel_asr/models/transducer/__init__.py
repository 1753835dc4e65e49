"""The `transducer` family, which fine-tunes Parakeet models with the RNN-T or the TDT loss."""
