app_name: moe
header: ""
footer: ""
template: |
  Train a Mixture-of-Experts language model: moe train [overrides], or python train.py [overrides]

  Examples
    moe train                                        a tiny GLM-4.5 on Python's standard library
    moe train moe=glm45 backend=sonicmoe             the same through SonicMoE, on a Hopper GPU
    moe train moe=olmoe data.path=book.txt           another family, on your own text
    moe train topk=group_limited balance.aux_coeff=0.01
    moe train recipe=smoke                           a whole experiment from recipes/
    moe train parallel=ep trainer.devices=4          expert parallelism on four ranks
    moe train resume=RUN                             continue a run, with its own config
    moe train resume=auto hydra.run.dir=RUN          start it, continue it or find it finished: repeat at will
    moe train logger=[csv,wandb] logger.tags=[first,small]           several loggers at once
    moe train trainer.devices=auto trainer.max_time=01:30:00         every GPU, for an hour and a half
    moe train callbacks=early_stopping callbacks.early_stopping.patience=5
    moe train plugins=[ideas.py] router.score=NAME +balance.losses.NAME=0.01     parts of your own
    moe train debug=profile                          where a step's time goes
    moe train --config-dir DIR recipe=mine           your own DIR/recipe/mine.yaml
    moe train -m balance.aux_coeff=0,0.01 router=softmax,sigmoid     a sweep of four runs
    moe train recipe=sweep_balance                   a ready sweep; then `moe report FOLDER`

  Groups (GROUP=OPTION; moe= also picks the family's router, topk and balance, and what you type wins)
  $APP_CONFIG_GROUPS
  Keys (KEY=VALUE): add `--cfg job` to a command to print them all as it would run them.
  The version: --version. Hydra's own flags: --hydra-help.
