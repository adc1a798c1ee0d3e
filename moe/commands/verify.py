"""`moe verify [overrides]`"""

import logging
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.errors import require

log = logging.getLogger(__name__)

USAGE = """\
Usage: moe verify [overrides], with the overrides of `moe train`

Runs one optimizer step of your routing, balance, backend, precision and layout on a small model, and compares its
losses, raw gradients and update with those of one CPU process in fp32 with the reference backend. It is the step that
training would run, with its CUDA graph and gradient sums. With trainer.precision=fp8, the reference emulates the same
casts. Exits with 1 on a mismatch.

  moe verify moe=deepseek_v3 parallel=ep trainer.devices=4"""


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    config = compose(arguments)
    # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
    from moe.training.launch.ranks import launch
    from moe.verify.verification import judge, trace_small_step

    config, trace = launch(trace_small_step, config)
    log.info(f"Ran one step with {config.layout}. Now the reference:")
    findings = judge(config, trace)

    log.info(f"\n{'':32}{'error':>10}{'tolerance':>11}")
    for finding in findings:
        log.info(
            f"{finding.what:32}{finding.error:10.1e}{finding.tolerance:11.1e}  {'ok' if finding.passed else 'MISMATCH'}"
        )
    failed = [finding.what for finding in findings if not finding.passed]
    require(not failed, f"Do not train with these settings. They differ from the reference in: {'; '.join(failed)}.")
    log.info("\nAll match the reference.")
