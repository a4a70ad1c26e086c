"""The calls that ask about a tensor, and neither read its values nor make another."""

SHAPE = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"}
)
KIND = frozenset(
    {"dtype", "is_floating_point", "is_complex", "element_size", "itemsize"}
    | {"device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_mps"}
    | {"is_contiguous", "is_nested", "is_sparse", "layout"}
)
QUESTIONS = SHAPE | KIND | {"requires_grad"}
AUTOGRAD_STATE = frozenset(
    {"grad", "grad =", "grad_fn", "is_leaf", "_base", "_version", "_set_grad_enabled"}
)
"""These read or set what autograd knows, and touch no values either."""
