"""Tensor expressions that are differentiated and compiled: `jit`, `grad` and `jvp`. See docs/tensor.md."""

from dfa.tensor.transforms import grad, jit, jvp, public, value_and_grad
from dfa.tracing import ShapeError, Tensor, networks, operations
from dfa.tracing.attention import attention as _attention

exp = public(operations.exp)
log = public(operations.log)
sqrt = public(operations.sqrt)
tanh = public(operations.tanh)
reciprocal = public(operations.reciprocal)
maximum = public(operations.maximum, tensors=2)
minimum = public(operations.minimum, tensors=2)
where = public(operations.where, tensors=3)
sum = public(operations.sum)
mean = public(operations.mean)
max = public(operations.max)
min = public(operations.min)
argmax = public(operations.argmax)
stop_gradient = public(operations.stop_gradient)
reshape = public(operations.reshape)
transpose = public(operations.transpose)
concatenate = public(operations.concatenate, lists=True)
stack = public(operations.stack, lists=True)
take = public(operations.take)
matmul = public(operations.matmul, tensors=2)
dot = public(operations.dot, tensors=2)

relu = public(networks.relu)
sigmoid = public(networks.sigmoid)
softmax = public(networks.softmax)
log_softmax = public(networks.log_softmax)
mean_squared_error = public(networks.mean_squared_error, tensors=2)
dropout = public(networks.dropout)
conv2d = public(networks.conv2d, tensors=2)
max_pool = public(networks.max_pool)
avg_pool = public(networks.avg_pool)
normalise = public(networks.normalise)
attention = public(_attention)

__all__ = ["ShapeError", "Tensor", "grad", "jit", "jvp", "value_and_grad"]
__all__ += [name for name, value in list(globals().items()) if hasattr(value, "__wrapped__")]
