"""The PyTorch device `tele`. Only `teletensor.torch` and `teletensor run` import it.

A tensor on it is a plain `torch.Tensor` with its layout and no data. Its storage object holds the handle of a buffer on
a worker. So views, autograd and `Module.to` are torch's own, and only the operators that compute go to the worker.
"""
