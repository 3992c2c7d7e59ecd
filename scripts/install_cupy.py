"""Where torch sees a CUDA card, adds the extra whose cupy is built for torch's own CUDA version."""

import importlib.util
import subprocess
import sys
from importlib.metadata import version

import torch

EXTRAS = {"12": "cu12", "13": "cu13"}


def main() -> None:
    if not torch.cuda.is_available() or importlib.util.find_spec("cupy"):
        return
    cuda_major = str(torch.version.cuda).partition(".")[0]
    extra = EXTRAS.get(cuda_major)
    if not extra:
        sys.exit(f"torch {torch.__version__} is not built for CUDA 12 or 13. CUDA_VISIBLE_DEVICES=-1 uses the CPU.")
    print(f"Installing the {extra} extra, for {torch.cuda.get_device_name()}.", flush=True)
    # Naming torch keeps pip from replacing it, or the CUDA libraries that it pins.
    command = [sys.executable, "-m", "pip", "install", "-q", "-e", f".[{extra}]", f"torch=={version('torch')}"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
