"""Resume state and weights, as safetensors and JSON."""
