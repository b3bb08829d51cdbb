"""What a start writes into the run folder before its first step."""

from importlib.metadata import version

from headway.errors import Tell
from headway.frameworks import DISTRIBUTIONS
from headway.plan import hardware
from headway.rundir import Record, saved_settings
from headway.training.branching import Parent
from headway.training.inputs import Inputs
from headway.training.job import Job
from headway.training.resuming import Earlier
from headway.training.tiers import Tiers


def record_start(
    job: Job, inputs: Inputs, tiers: Tiers, earlier: Earlier | None, parent: Parent | None, tell: Tell
) -> None:
    assert inputs.training is not None, "the leader always loads"
    folder = tiers.folder
    before, branch = earlier, earlier.record.branch if earlier else None
    if parent:
        before, branch = (
            parent.run,
            {"run": str(parent.run.folder.path), "step": parent.step, "offset": inputs.offset},
        )
    # A resume has found the weights the same. A branch may have another teacher.
    weights = earlier.record.fingerprints if earlier else job.fingerprints()
    record = Record(
        settings=saved_settings(job.config),
        versions={name: version(name) for name in DISTRIBUTIONS},
        devices=hardware.describe_devices(),
        fingerprints={**weights, "data.train": inputs.training.fingerprint},
        planned=sorted({*job.planned, *(before.still_planned(job.config) if before else ())}),
        steps=inputs.steps,
        chat_template=inputs.training.chat_template,
        stop_tokens=[int(token) for token in inputs.training.stop_tokens],
        exported_step=earlier.record.exported_step
        if earlier and earlier.config.export == job.config.export
        else None,
        identity=tiers.run,
        best=folder.read_record().best if earlier else None,
        branch=branch,
    )
    is_another_run = not earlier and folder.is_run() and not folder.started_as(record)
    if is_another_run and (kept := folder.set_metrics_aside()):
        tell(
            f"An attempt with other settings had saved no checkpoint here. Its metrics are now in {kept.name}."
        )
    folder.drop_torn_metrics()
    # The record first: it is what makes this a run folder, whose other files may be replaced.
    folder.write_record(record)
    folder.write_config()
