"""Solutions to the exercises of notebook 7, in their order."""

import numpy as np

from refnn import irreps


def path_count():
    return sum(min(l1 + l2, 2) - abs(l1 - l2) + 1 for l1 in range(3) for l2 in range(3))


def triple_product(C, a, b, c):
    cross = np.sqrt(2) * np.einsum("abc,a,b->c", C, b, c)[1:4]
    return np.sqrt(3) * np.einsum("abc,a,b->c", C, a, cross)[0]


def tensor_forward(case):
    kernel = case.params["kernel"]
    max_degrees = [size - 1 for size in kernel.shape[1:6:2]]
    C = irreps.clebsch_gordan(*max_degrees)
    degrees = np.ix_(*(np.sqrt(np.arange(size)).astype(int) for size in C.shape))
    y = np.zeros((len(case.x1), 2, C.shape[2], kernel.shape[-1]))
    for p1, p2 in np.ndindex(2, 2):
        p3 = p1 ^ p2  # parities multiply
        W = C[..., None] * kernel[p1, :, p2, :, p3][degrees]
        y[:, p3] += np.einsum("abcf,naf,nbf->ncf", W, case.x1[:, p1], case.x2[:, p2])
    return y
