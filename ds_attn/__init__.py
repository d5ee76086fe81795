"""Fast attention for DeepSpeed training, with exact gradients in every mode."""
