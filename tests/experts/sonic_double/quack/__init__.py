"""A CPU stand-in for the QuACK that a build of SonicMoE carries."""
