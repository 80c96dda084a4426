"""Models of Hugging Face's transformers, as programs that generate. Only `loading` can be imported without torch."""
