"""Where rows of metrics go: always to metrics.jsonl, and to TensorBoard or Weights & Biases if asked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec

from icvit import distributed
from icvit.errors import UserError, require
from icvit.runs.run import Run
from icvit.training.config import TrainingConfig

Log = Callable[[dict[str, float]], None]


def require_installed(sinks: Sequence[str]) -> None:
    for name in sinks:
        require(find_spec(name), f"sinks={name} needs a package: pip install {name}")


@contextmanager
def metrics_log(run: Run, config: TrainingConfig, resumed_after: int | None) -> Iterator[Log]:
    """Yield `log(row)`, which writes on the first process only. Rows of steps to be repeated are dropped."""
    first_step = 0 if resumed_after is None else resumed_after + 1
    with ExitStack() as stack:
        sinks: list[Log] = []
        if distributed.rank() == 0:
            run.forget_after(first_step - 1)
            sinks.append(run.log)
            if "tensorboard" in config.sinks:
                sinks.append(stack.enter_context(_tensorboard(run, first_step)))
            if "wandb" in config.sinks:
                sinks.append(stack.enter_context(_wandb(run, config)))

        def log(row: dict[str, float]) -> None:
            for sink in sinks:
                sink(row)

        yield log


@contextmanager
def _tensorboard(run: Run, first_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(row: dict[str, float]) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with SummaryWriter(run.folder / "tensorboard", purge_step=first_step) as writer:
        yield log


@contextmanager
def _wandb(run: Run, config: TrainingConfig) -> Iterator[Log]:
    import wandb

    try:
        tracked = wandb.init(
            id=run.record()["id"],  # every restart adds to the same curves
            resume="allow",
            name=run.folder.resolve().name,
            dir=run.folder,
            config=asdict(config),
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
    except wandb.Error as error:
        raise UserError(
            f"sinks=wandb did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    tracked.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint
    try:
        yield tracked.log
    finally:
        tracked.finish()
