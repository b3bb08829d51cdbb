"""From settings, a kind of device and a count to the ranked layouts. It needs no devices and no weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import jax

from headway import hub, models
from headway.config import Config
from headway.errors import InputError, Tell
from headway.hub.tokenizer import has_tokenizer
from headway.plan import hardware as local
from headway.plan.advice import mesh_error, what_would_fit
from headway.plan.defaults import with_model_defaults
from headway.plan.layout import Layout, rank
from headway.plan.sheets import GIB, THIS_MACHINE, Hardware, data_sheet, plain_name, read_hardware
from headway.plan.teacher import Teacher
from headway.plan.tuning import tuned
from headway.plan.work import Work


@dataclass(frozen=True)
class Plan:
    work: Work
    hardware: Hardware
    count: int
    layouts: list[Layout]
    """Best first. Where none fits, the first is the smallest."""
    assumed: dict[str, int] = field(default_factory=dict)
    """Settings that were left out, and whose defaults would make the plan meaningless."""

    @property
    def model(self) -> models.Model:
        return self.work.model

    @property
    def best(self) -> Layout:
        return self.layouts[0]

    @property
    def config(self) -> Config:
        """The settings, with the best layout's."""
        return self.work.config.replace(self.best.settings)

    @property
    def chosen(self) -> list[str]:
        """The settings that the user left to the planner."""
        asked = self.work.config.flat()
        return [key for key in self.best.settings if asked[key] in (None, "auto")]

    def mfu(self, layout: Layout) -> float:
        return (
            self.work.batch
            * self.work.row_flops
            / (layout.seconds * self.count * 1e12 * self.hardware.tflops)
        )

    def what_would_fit(self) -> list[str]:
        return [] if self.best.fits else what_would_fit(self.work, self.hardware, self.count)

    def refuse_what_cannot_fit(self) -> None:
        """A user who has set both remat and the microbatches overrules the estimate."""
        best, train = self.best, self.work.config.train
        # A CPU's devices draw on one pool, and need not all have their workspace at once.
        doubtful = best.memory_parts["workspace"] if self.hardware.platform == "cpu" else 0
        if best.memory - doubtful > self.hardware.memory and "auto" in (train.remat, train.microbatches):
            raise InputError(
                f"this job needs about {best.memory / GIB:,.1f} GiB on each device even with {best.describe()}, "
                f"and {self.hardware.memory / GIB:.1f} GiB are usable. What would fit: "
                f"{'; or '.join(self.what_would_fit())}. To try anyway, set train.remat and train.microbatches."
            )

    def notes(self) -> list[str]:
        """What the best layout wastes or risks."""
        best, batch, notes = self.best, self.work.batch, []
        if not best.fits:
            notes.append(
                f"Warning: these settings need about {best.memory / GIB:,.1f} GiB a device, "
                f"and {self.hardware.memory / GIB:.1f} GiB are usable."
            )
        if best.fits and best.saves_in_place:
            notes.append("There is no room for a copy of the state, so the steps wait for each checkpoint.")
        if best.rows > batch:
            notes.append(
                f"Warning: train.batch_size = {batch} does not divide among the devices and microbatches, so "
                f"each step has {best.rows - batch:,} empty row(s). The result is the same, but a batch of "
                f"{best.rows:,} would take no longer."
            )
        if (size := best.mesh_sizes["expert"]) > 1 and not self.work.has_experts:
            notes.append(f"The model has no experts, so sharding.expert = {size} splits only the batch.")
        return notes + models.layout_notes(self.model, best.mesh_sizes, self.work.config.sharding)


def make_plan(
    model: models.Model, config: Config, hardware: Hardware, count: int, teacher: models.Model | None = None
) -> Plan:
    """For settings whose precision and row length are settled."""
    work = Work(model, config, teacher)
    if not (layouts := rank(work, hardware, count, config.sharding.sizes)):
        raise mesh_error(work, hardware, count)
    return Plan(work, hardware, count, layouts)


def plan_for(config: Config, hardware_name: str, count: int | None, tell: Tell) -> Plan:
    """Of the model that the settings name, on a data sheet's device, on a TOML file's, or on this machine's."""
    if config.model.source is None:
        raise InputError(
            "there is no model to plan for. Give --model, or a file of settings with model.source."
        )
    is_local = plain_name(hardware_name) in THIS_MACHINE
    if is_local:
        hardware, count = _this_machine(count, config.cluster.hosts, config.cluster.hosts_on_a_machine)
    else:
        file = Path(hardware_name)
        is_file = file.suffix.lower() == ".toml" or file.is_file()
        hardware = read_hardware(file) if is_file else data_sheet(hardware_name)
    if count is None:
        raise InputError(f"how many of {hardware.name} are there? Give --devices N.")
    source = hub.resolve(config.model.source, config.model.revision)
    model = models.describe(hub.read_config(source), source.name, tell)
    is_fast = hardware.platform != "cpu" or hardware.flops("float32") < hardware.flops("bfloat16")
    teacher = Teacher.open(config, tell)
    if teacher and has_tokenizer(teacher.source):
        names = config.model
        tokenizer = hub.resolve(names.tokenizer, names.tokenizer_revision) if names.tokenizer else source
        if has_tokenizer(tokenizer):
            teacher.check_vocabulary(model, tokenizer, tell)
    config = with_model_defaults(
        config, model, tell, None if is_local else is_fast, teacher.model if teacher else None
    )
    model = tuned(model, source, config)
    assumed = {}
    if not is_local and "batch_size" not in config.train.model_fields_set and config.train.batch_size < count:
        assumed["train.batch_size"] = count
        tell(f"train.batch_size is not set, so this plan is for one row a device: {count:,} rows.")
    plan = make_plan(
        model, config.replace(assumed), hardware, count, teacher.frozen(config) if teacher else None
    )
    return replace(plan, assumed=assumed)


def _this_machine(count: int | None, hosts: int, together: int) -> tuple[Hardware, int]:
    """On a CPU, `count` devices share the machine, as they do with JAX_NUM_CPU_DEVICES."""
    local.require_devices()
    per_process = jax.local_device_count()
    memory, count = local.device_memory(together), count or hosts * per_process
    if jax.default_backend() != "cpu":
        return local.local_hardware(memory, per_process), count
    wanted = max(1, count // hosts)
    return local.local_hardware(memory * per_process / wanted, wanted, local.peak_flops() / together), count
