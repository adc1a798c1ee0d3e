"""One file per `moe` subcommand, and the Hydra glue that they share."""
