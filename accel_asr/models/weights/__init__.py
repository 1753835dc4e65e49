"""A model's weights: finding and reading their files, and naming, freezing and casting their tensors."""
