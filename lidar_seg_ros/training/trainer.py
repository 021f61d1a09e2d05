"""The optimization loop, shared by training and adaptation."""

from collections.abc import Callable, Iterable
from copy import deepcopy

import torch
from torch import Tensor

from lidar_seg_ros.common.distributed import all_reduce_gradients, all_reduce_sum
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.network import UNet
from lidar_seg_ros.model.serialization import Model, ModelConfig
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.training.batch_loader import iter_batches
from lidar_seg_ros.training.data.batches import Batch, BatchDataset, TeacherBatch
from lidar_seg_ros.training.distillation import compute_distillation_loss, prepare_teacher
from lidar_seg_ros.training.loss import SegmentationLoss
from lidar_seg_ros.training.optimizer import MuonAdam
from lidar_seg_ros.training.recipe import Recipe
from lidar_seg_ros.training.sync_batch_norm import convert_sync_batch_norm
from lidar_seg_ros.training.weight_averaging import list_float_tensors

# Reading a loss synchronizes with the GPU, so losses are read and reported as means over this many steps.
REPORT_INTERVAL = 20


def check_backend_trainable(backend: Backend) -> None:
    if not backend.supports_backward:
        raise InputError(f"backend {backend.name} has no backward pass on {backend.device}: use --backend numba")


def get_learning_rate(step: int, recipe: Recipe) -> float:
    """Linear warm-up over 2% of the steps, a plateau, and linear decay to zero over the last 60%."""
    progress = step / recipe.steps
    return recipe.learning_rate * min(0.1 + progress / 0.02, 1, (1 - progress) / 0.6)


class Trainer:
    """A network and its optimizer state. `averaged_network` is the result: with `ema_decay`, the moving average."""

    def __init__(self, recipe: Recipe, config: ModelConfig, backend: Backend, teacher: Model | None = None) -> None:
        self.recipe = recipe
        self.config = config
        self.backend = backend
        torch.manual_seed(recipe.seed)
        self.network = config.build_network().to(backend.device).train(not recipe.freeze_batch_norm)
        convert_sync_batch_norm(self.network)
        self.averaged_network = deepcopy(self.network) if recipe.ema_decay else self.network
        self._teacher_network = teacher and prepare_teacher(teacher, config, backend.device)
        self.optimizer = MuonAdam(self.network, recipe.weight_decay, backend.training_dtype == torch.float16)
        self.steps_done = 0

    def initialize_from(self, model: Model) -> None:
        """Copy the weights of `model`. A class's output is the mean of those mapped to it, or else stays random."""
        class_indices = ClassSet(self.recipe.classes).map_predictions([c.name for c in model.config.classes])[1:]
        weights = model.network.state_dict()
        for name, values in self.network.head.state_dict().items():
            for index in set(class_indices[class_indices >= 0].tolist()):
                values[index] = weights[f"head.{name}"][torch.from_numpy(class_indices == index)].mean(dim=0)
            weights[f"head.{name}"] = values
        self.network.load_state_dict(weights)
        self.averaged_network.load_state_dict(weights)

    def fit(
        self, batches: BatchDataset, loss_function: SegmentationLoss, on_report: Callable[[dict[str, float]], object]
    ) -> None:
        """Run the recipe's remaining steps. Raises InputError if the loss diverges.

        `on_report` receives the mean loss terms and the learning rate, every REPORT_INTERVAL steps and at the end.
        """
        recent_terms = []
        averaged_tensors = list_float_tensors(self.averaged_network)
        current_tensors = list_float_tensors(self.network)
        for batch in iter_batches(batches, range(self.steps_done, self.recipe.steps), self.backend.device):
            learning_rate = get_learning_rate(self.steps_done, self.recipe)
            terms = self.backpropagate(batch, loss_function)
            self.optimizer.step(learning_rate)
            self.steps_done += 1
            if self.recipe.ema_decay:
                # Early in the run, the average spans only the last tenth of the steps so far.
                decay = min(self.recipe.ema_decay, self.steps_done / (self.steps_done + 10))
                torch._foreach_lerp_(averaged_tensors, current_tensors, 1 - decay)
            recent_terms.append(torch.stack(list(terms.values())))
            if self.steps_done % REPORT_INTERVAL == 0 or self.steps_done == self.recipe.steps:
                means = all_reduce_sum(torch.stack(recent_terms).mean(dim=0)).cpu()
                recent_terms.clear()
                if not means.isfinite().all():
                    raise InputError(f"the loss is no longer finite at step {self.steps_done}: lower the learning_rate")
                scalars = dict(zip(terms, means.tolist(), strict=True))
                on_report({"loss": sum(scalars.values()), **scalars, "learning_rate": learning_rate})

    def backpropagate(self, batch: Batch, loss_function: SegmentationLoss) -> dict[str, Tensor]:
        """Accumulate the loss-scaled gradients of all ranks, and return this rank's detached loss terms."""
        terms = self._compute_loss_terms(batch, loss_function)
        self.optimizer.scaler.scale(torch.stack(list(terms.values())).sum()).backward()  # type: ignore[no-untyped-call]
        all_reduce_gradients(self.network)
        return {name: term.detach() for name, term in terms.items()}

    @torch.no_grad()
    def evaluate_loss(self, batches: Iterable[Batch], loss_function: SegmentationLoss) -> float:
        """Return the sum of the losses of `batches`."""
        return sum(float(sum(self._compute_loss_terms(batch, loss_function).values())) for batch in batches)

    def compute_logits(self, network: UNet, batch: Batch | TeacherBatch) -> Tensor:
        backend = self.backend
        features = self._upload(batch.features).to(backend.training_dtype)
        keys = torch.as_tensor(batch.keys).numpy()
        if network.training and (keys[0] ^ keys[-1]) >> 3 * (network.levels - 1) == 0:
            raise InputError("a batch has one voxel at the coarsest level, too few for BatchNorm: raise scans_per_step")
        logits: Tensor = network(backend, backend.build_grid(keys, network.levels), features)
        return logits

    def _compute_loss_terms(self, batch: Batch, loss_function: SegmentationLoss) -> dict[str, Tensor]:
        logits = self.compute_logits(self.network, batch)
        terms = loss_function(logits, self._upload(batch.targets))
        if self._teacher_network and batch.teacher:
            with torch.no_grad():
                teacher_logits = self.compute_logits(self._teacher_network, batch.teacher)
            loss = compute_distillation_loss(logits, teacher_logits[self._upload(batch.teacher.rows)])
            terms["distillation"] = self.recipe.distillation_weight * loss
        return terms

    def _upload(self, array: object) -> Tensor:
        return torch.as_tensor(array).to(self.backend.device, non_blocking=True)
