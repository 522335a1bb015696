"""From the header of a GGUF file to a model's spec and catalog."""
