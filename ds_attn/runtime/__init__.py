"""What runs around a model: the engine's set-up, activation checkpointing and frozen rows."""
