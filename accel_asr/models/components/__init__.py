"""Building blocks that several model families share: features, vocabularies, SpecAugment, attention and CTC search."""
