"""Faulty irrep Dense layers."""

from tests.ports.dense import Dense


class DenseBiasOnPseudoscalars(Dense):
    """The bias is added to degree 0 of both parities."""

    target = "dense"

    def add_scalar_bias(self, y, bias):
        y[..., 0, :] += bias

    def scalar_bias_grad(self, dy):
        return self.column_sums(dy[..., 0, :])


class DensePlanesAsTensorAndPseudotensor(Dense):
    """The parity axis is read as (tensor, pseudotensor), which swaps odd degrees' kernels."""

    target = "dense"

    def sign(self, planes, plane, degree):
        return "+-"[(plane + degree) % 2]


class DenseKernelGradAveragesComponents(Dense):
    """A kernel's gradient is the mean over its 2l + 1 components, not the sum."""

    target = "dense"

    def kernel_grad(self, block, x, dy):
        return super().kernel_grad(block, x, dy) / (2 * block.degree + 1)


class DenseInputGradOfOneTile(Dense):
    """The input gradient sums over the first 64 output features only."""

    target = "dense"

    def block_input_grad(self, block, dy):
        return self.matmul(dy[..., :64], self.kernel(block)[:, :64].T)
