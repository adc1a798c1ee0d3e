name: wandb # online with credentials, otherwise offline
project: null # null is $WANDB_PROJECT, or moe-recipes
entity: null # the team; null is your default
run_name: null # null names the run after its overrides
tags: [] # to filter runs by
notes: null # a longer description of the run
