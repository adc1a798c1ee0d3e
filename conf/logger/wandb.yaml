name: wandb # online with credentials, otherwise offline
