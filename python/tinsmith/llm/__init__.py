"""Language models: GPT-2 and the Llama family, from a Hugging Face name, a folder or a GGUF file."""
