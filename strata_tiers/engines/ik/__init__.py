"""ik_llama.cpp's server, as `serve` sees it. It is a fork of llama-server, with files and traps of its own."""
