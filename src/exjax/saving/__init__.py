"""The `.exjax` file: safetensors, with the program as JSON in its metadata."""
