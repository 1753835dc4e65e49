"""What the families that start from a transformers model share."""
