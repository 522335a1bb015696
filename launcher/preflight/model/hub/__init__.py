"""Downloads a model into the Hugging Face cache, through huggingface_hub."""
