"""The progress bar and TensorBoard curves of a training run."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


class TrainingLogger:
    def __init__(self, log_directory: Path, steps_done: int, step_count: int) -> None:
        # purge_step discards what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(log_directory, purge_step=steps_done + 1, flush_secs=10)
        self._progress_bar = tqdm(desc="training", total=step_count, initial=steps_done, unit="step", mininterval=1)
        self._postfix: dict[str, str] = {}

    def add_scalars(self, steps_done: int, scalars: dict[str, float], validation_scores: dict[str, float]) -> None:
        """`validation_scores` is empty if there is no new validation; the bar then keeps the last one."""
        for name, value in (scalars | {f"miou/{name}": score for name, score in validation_scores.items()}).items():
            self._writer.add_scalar(name, value, steps_done)
        self._postfix["loss"] = f"{scalars['loss']:.3f}"
        self._postfix |= {f"mIoU {name}": f"{score:.1f}" for name, score in validation_scores.items()}
        self._progress_bar.set_postfix(self._postfix, refresh=False)
        self._progress_bar.update(steps_done - self._progress_bar.n)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._progress_bar.close()
        self._writer.close()
