"""llama.cpp's llama-server: its slot files, its flags, and one class for each version of it."""
