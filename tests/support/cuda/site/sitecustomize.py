"""With this folder on PYTHONPATH, every Python process runs on the CUDA stand-in."""

from tests.support import cuda

cuda.install()
