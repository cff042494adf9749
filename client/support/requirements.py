"""Checks for the optional libraries that front ends need, so that a missing one is named."""

import importlib.util


def require_torch() -> None:
    remedy = "Install it with `pip install 'teletensor[torch]'`. A build for the CPU alone will do."
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(f"The tele device needs PyTorch. {remedy}", name="torch")
    import torch
    from torch.utils import backend_registration

    if torch.__version__ < "2.11" or not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise ImportError(
            f"The tele device needs torch 2.11 or later with its interface for devices in Python, and this is torch "
            f"{torch.__version__}. {remedy}"
        )


def require_dask() -> None:
    if importlib.util.find_spec("dask") is None:
        raise ModuleNotFoundError(
            "teletensor.dask needs Dask. Install it with `pip install 'teletensor[dask]'`.", name="dask"
        )
