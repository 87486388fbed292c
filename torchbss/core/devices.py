"""The ``--device`` option."""

import torch


def choose_device(name: str | None) -> torch.device:
    """The named device once it has proved to work, else CUDA if it is there, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, depending on how it was built
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0].split('. ')[0]}") from None
    return torch.device(name)
