"""Runs as someone else might have stored them."""

import hashlib
import json


def rewrite_config(run, change):
    """Calls `change` on the config of the run's one checkpoint, and leaves that checkpoint whole."""
    (file,) = run.glob("checkpoints/*/manifest.json")
    manifest = json.loads(file.read_text())
    del manifest["checksum"]
    change(manifest["config"])
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps(manifest | {"checksum": checksum}))
