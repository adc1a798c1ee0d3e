"""A small stored run, and ways to look into it and to change it."""

import hashlib
import json

EIGHT = ["trainer.max_steps=8", "trainer.checkpoint_every=2", "trainer.keep_checkpoints=null"]


def tensor_files(checkpoint):
    return {name: digest for name, digest in read_manifest(checkpoint)["files"].items() if name.endswith(".distcp")}


def read_manifest(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def write_manifest(checkpoint, **changes):
    manifest = {key: value for key, value in read_manifest(checkpoint).items() if key != "checksum"} | changes
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"checksum": checksum}))


def zero_some_bytes(file):
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(64))
