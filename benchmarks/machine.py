"""What this machine has of what `make gpu` needs: python -m benchmarks.machine"""

import importlib.metadata
import platform
import sys
import warnings

NEEDED = "torch triton transformers peft optree einops numpy safetensors xxhash cloudpickle tqdm psutil"
FOR_THE_TESTS = "pytest pytest-timeout hypothesis matplotlib"


def main():
    print(f"Python {platform.python_version()}")
    missing = []
    for name in f"{NEEDED} {FOR_THE_TESTS}".split():
        try:
            print(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
    if missing:
        sys.exit(f"Missing: {' '.join(missing)}. Install them, or put their wheels in a folder and pass WHEELS=folder.")

    import torch

    from fmpt.ops import kernels

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    warnings.simplefilter("error", RuntimeWarning)  # a kernel that gives way
    values = torch.zeros(64, device="cuda")
    kernels(values.device).add(values, [values], True)


if __name__ == "__main__":
    main()
