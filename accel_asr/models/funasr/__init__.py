"""FunASR's own networks and tokenizers, on our data path and in our loop."""
