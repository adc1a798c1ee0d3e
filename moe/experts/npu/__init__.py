"""Huawei's Ascend NPUs, through torch_npu."""
