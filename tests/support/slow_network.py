"""A slow network for gloo, planted below everything that a script or hpcbench can see."""

import time

import torch

_libraries = []


def slow_down(operator, seconds):
    """From now on, each call of this operator of c10d takes that much longer on every rank.

    Returns a function that ends it.
    """
    real = torch.library.get_kernel(f"c10d::{operator}", "CPU")

    def slow(keys, *args):
        time.sleep(seconds)
        return real.call_boxed(keys, *args)

    _libraries.append(torch.library.Library("c10d", "IMPL"))
    _libraries[-1].impl(operator, slow, "CPU", with_keyset=True)
    return _libraries[-1]._destroy
