"""The parts of the way from a command line to a checked `Config`, which hydra_app.py joins."""
