import numpy as np
import torch


def assert_same_bits(got, want):
    """Equal values with equal signs of zero. Any NaN equals any other."""
    got, want = (x.double().cpu().numpy() if torch.is_tensor(x) else np.asarray(x, np.float64) for x in (got, want))
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
