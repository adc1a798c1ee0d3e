"""The typed schema and its checks. Plain dataclasses: nothing here imports torch or Hydra."""
