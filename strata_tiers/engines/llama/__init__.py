"""llama-server's formats: its slot files, its flags and its request bodies. `serve` does the talking."""
