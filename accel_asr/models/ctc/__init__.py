"""The `ctc` family, which fine-tunes the models that transformers' `AutoModelForCTC` loads."""
