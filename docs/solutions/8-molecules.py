"""Solutions to the exercises of notebook 8, in their order."""

import numpy as np


def force_and_torque():
    return np.zeros((2, 3))  # they are the energy's slopes along a shift and along a turn


def angle_backward(case, dy):
    length_a, length_b = (np.linalg.norm(x, axis=-1, keepdims=True) for x in (case.a, case.b))
    a, b = case.a / length_a, case.b / length_b
    cosine = (a * b).sum(-1, keepdims=True)
    dcosine = 2 * (cosine + 1 / 3) * dy[:, None]
    return dcosine * (b - cosine * a) / length_a, dcosine * (a - cosine * b) / length_b
