"""The `speech-llm` family, in which a projector feeds a speech encoder's output to a causal language model."""
