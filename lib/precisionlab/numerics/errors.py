"""The measure of error that every notebook shares."""

import torch
from torch import Tensor


def relative_error(result: Tensor, reference: Tensor) -> float:
    """‖result − reference‖ / ‖reference‖ over all elements, in float64. It is NaN or infinite if the result is."""
    reference = reference.detach().double()
    difference = torch.linalg.vector_norm(result.detach().to(reference) - reference)
    return 0.0 if difference == 0 else float(difference / torch.linalg.vector_norm(reference))
