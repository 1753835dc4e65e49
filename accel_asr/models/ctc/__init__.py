"""Fine-tuning what `AutoModelForCTC` loads."""
