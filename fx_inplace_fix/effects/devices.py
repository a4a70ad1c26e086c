"""What kernels on other devices save, beyond what the table measured on the CPU.

A model is often analysed on the CPU and trained on a GPU, so its effects must hold for both.
The facts are read from the formulas in torchgen's `derivatives.yaml`.
"""

from __future__ import annotations

from .facts import RESULT, Effects

_SEQUENCE = f"{RESULT}0", "0", "input", "hx"  # `_cudnn_rnn` and `miopen_rnn`.
_ATTENTION = RESULT, "0", "1", "2", "3", "query", "key", "value", "attn_mask"
# For each call, the slots that some kernel saves as soon as any operand needs a gradient.
_SAVED = {
    **dict.fromkeys(("nn.RNN", "nn.GRU", "nn.LSTM"), _SEQUENCE),
    **dict.fromkeys(("torch.rnn_tanh", "torch.rnn_relu", "torch.gru", "torch.lstm"), _SEQUENCE),
    # `_thnn_fused_lstm_cell` saves the new cell state, and both fused cells save the old state.
    "nn.LSTMCell": (f"{RESULT}1", "hx"),
    "torch.lstm_cell": (f"{RESULT}1", "1"),
    "nn.GRUCell": ("hx",),
    "torch.gru_cell": ("1",),
    "torch.scaled_dot_product_attention": _ATTENTION,  # The fused kernels save their output.
    **dict.fromkeys(("torch.ctc_loss", "F.ctc_loss"), (RESULT,)),  # `_cudnn_ctc_loss`.
}


def on_any_device(name: str, effects: Effects) -> Effects:
    """`effects`, as measured for the call `name`, with the saves of other devices' kernels."""
    if name not in _SAVED:
        return effects
    needs = {operand for _, operand in effects.gradients}
    return effects | Effects(saves=frozenset((s, need) for s in _SAVED[name] for need in needs))
