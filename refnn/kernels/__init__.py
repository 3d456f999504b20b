"""The mathematics: forward/backward pairs in plain NumPy.

Every `*_forward` returns `(y, saved)`. Its `*_backward` takes `saved` and `dy`, the gradient of
a scalar loss with respect to `y`, and returns the gradients of the inputs. No kernel checks or
changes its arguments.

A good order to read in: linear, activations, layer_norm, dropout, softmax, steps, attention,
self_attention, encoder, irrep_dense, irrep_tensor.
"""
