"""The CUDA device, through cupy. Importing this package imports cupy."""

from .device import CudaDevice, free_bytes
from .pinning import Pinning

__all__ = ["CudaDevice", "Pinning", "free_bytes"]
