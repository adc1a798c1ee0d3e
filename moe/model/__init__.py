"""The MoE layer and the decoder around it, written as if there were one device."""
