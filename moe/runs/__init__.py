"""What a run stores: its folder, its checkpoints and their manifests. Nothing here knows Lightning."""
