"""What the families that fine-tune a transformers model share: reading it, describing it, LoRA and token losses."""
