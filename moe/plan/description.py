"""What `moe plan` prints."""

from moe.model.stages import pipeline_stages
from moe.plan.fitting import advice
from moe.plan.plan import Plan
from moe.plan.text import describe_blocks, describe_memory, describe_step, describe_traffic, labelled, size

H100_TFLOPS = 989


def describe(plan: Plan, available: float, source: str, mfu: float) -> str:
    config, total = plan.config, plan.memory.total
    step_tokens = config.data.global_batch * config.data.seq_len
    trained = sum(each.numel() for each in plan.decoder.parameters() if each.requires_grad)
    facts = {
        "Parameters": f"{plan.params_total:,} total, {plan.params_active:,} active (without embedding and head)"
        + f", {trained:,} trained" * (trained < plan.params_total),
        **describe_step(config),
        "FLOPs": f"{plan.flops_per_token:.3g} per token, {plan.flops_per_token * step_tokens:.3g} per step",
        "Tokens": f"{step_tokens * config.trainer.max_steps:,} in {config.trainer.max_steps:,} steps",
        "Time": _describe_time(plan, mfu),
        "Checkpoint": _describe_checkpoint(plan),
    }
    if config.parallel.pp > 1:
        sizes = ",".join(str(len(part)) for part in pipeline_stages(config, plan.decoder))
        facts["Pipeline"] = f"stages of [{sizes}] blocks; a rank waits for {plan.bubble:.0%} of a step (the bubble)"
        facts["Fullest"] = f"the ranks with {describe_blocks(plan.fullest.decoder.parts)}, which the tables are of"
    if plan.dispatch_bytes:
        facts["Dispatch"] = f"{size(plan.dispatch_bytes)} per step on the way to the experts, over all ranks"
    verdict = "Fits" if plan.fits(available) else "May not fit" if total <= available else "Does not fit"
    return "\n\n".join(
        [
            labelled(facts),
            *([describe_traffic(plan.traffic)] if config.trainer.world_size > 1 else []),
            describe_memory(plan.memory),
            f"{verdict}: {total / available:.0%} of {size(available)} ({source})."
            + ("" if plan.fits(available) else f"\n{advice(plan)}"),
        ]
    )


def _describe_time(plan: Plan, mfu: float) -> str:
    trainer, data = plan.config.trainer, plan.config.data
    if trainer.peak_tflops is None and not (trainer.accelerator == "cuda" and trainer.computes_in_bf16):
        return "unknown; set trainer.peak_tflops for this device"
    tflops, whose = (trainer.peak_tflops, "") if trainer.peak_tflops else (H100_TFLOPS, "an H100's ")
    flops = plan.flops_per_token * data.global_batch * data.seq_len * trainer.max_steps
    days = flops / (mfu * tflops * 1e12) / (24 * 3600)
    kind = "GPU" if trainer.accelerator == "cuda" else trainer.accelerator.upper()
    return (
        f"{_rounded(days)} {kind}-days, {_rounded(days / trainer.world_size)} days on {trainer.world_size}, "
        f"if it reaches {100 * mfu:g}% of {whose}{tflops:g} TFLOP/s (--mfu)"
    )


def _rounded(days: float) -> str:
    return f"{days:,.0f}" if days >= 100 else f"{days:.3g}"


def _describe_checkpoint(plan: Plan) -> str:
    trainer = plan.config.trainer
    if trainer.checkpoint == "none":
        return "none"
    on_disk, staged = plan.checkpoint
    return f"{size(on_disk)} on disk; a background save holds {size(staged * trainer.devices)} of each node's RAM"
