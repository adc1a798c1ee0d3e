"""The gated activations and their derivatives, on fp32 tiles."""

import triton
import triton.language as tl


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr) -> tuple:
    """The activation, and its derivatives by gate and by up. The compiler drops what a caller does not use."""
    if LIMIT is not None:
        gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        # `where` keeps a NaN, as torch.clamp does; `minimum` would hide it.
        gate = tl.where(gate_clamped, LIMIT, gate)
        up = tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up)

    if NAME == "reglu":
        value, slope = tl.where(gate < 0, 0.0, gate), tl.where(gate > 0, 1.0, 0.0)
    else:
        # The others are all gate * sigmoid(f(gate)). `scaled` is gate * f'(gate).
        if NAME == "geglu":
            linear = 1.5957691216057308 * gate  # 2 sqrt(2 / pi), since (1 + tanh(x)) / 2 = sigmoid(2x)
            cubic = 0.044715 * linear * gate * gate
            argument, scaled = linear + cubic, linear + 3 * cubic
        elif NAME == "gpt_oss_swiglu":
            argument, scaled = 1.702 * gate, 1.702 * gate
            up += 1
        else:
            tl.static_assert(NAME == "swiglu" or NAME == "clamped_swiglu", "unknown activation")
            argument, scaled = gate, gate
        # exp2 and rsqrt are one instruction each; exp and a division add range checks that a sigmoid does not need.
        root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * argument))
        sigmoid = root * root
        value, slope = gate * sigmoid, sigmoid + sigmoid * (1 - sigmoid) * scaled

    by_gate, by_up = slope * up, value
    if LIMIT is not None:
        by_gate, by_up = tl.where(gate_clamped, 0.0, by_gate), tl.where(up_clamped, 0.0, by_up)
    return value * up, by_gate, by_up
