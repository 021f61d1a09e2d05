import numpy as np
import pytest
import torch

from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES
from lidar_seg_ros.training.data.scene import encode_class_ids
from lidar_seg_ros.training.data.targets import IGNORED_TARGET, TargetMapping
from lidar_seg_ros.training.loss import SegmentationLoss

NAMES = [c.name for c in SEMANTICKITTI_CLASSES[1:]]
TARGETS = TargetMapping(ClassSet("semantickitti19"))
LOSS = SegmentationLoss(TARGETS.allowed, np.ones(len(TARGETS.allowed), int), 0, 1, torch.device("cpu"))


def test_single_class_targets_give_cross_entropy():
    logits, targets = torch.randn(50, 19), torch.arange(50) % 20 - 1
    expected = torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED_TARGET)
    torch.testing.assert_close(LOSS(logits, targets)["cross_entropy"], expected)


def compute_sorted_lovasz(logits, targets):
    """Berman, Triki and Blaschko's definition."""
    probabilities, targets, losses = logits.softmax(dim=1)[targets >= 0], targets[targets >= 0], []
    for present in targets.unique():
        errors, order = ((targets == present).float() - probabilities[:, present]).abs().sort(descending=True)
        members = (targets == present).float()[order]
        jaccard = 1 - (members.sum() - members.cumsum(0)) / (members.sum() + (1 - members).cumsum(0))
        losses.append(errors @ jaccard.diff(prepend=torch.zeros(1)))
    return torch.stack(losses).mean()


def test_histogram_lovasz_matches_sorted_form():
    torch.manual_seed(0)
    targets = torch.randint(-1, 7, (3000,))
    logits = (2 * torch.randn(3000, 19) + 3 * (targets[:, None] == torch.arange(19))).requires_grad_()
    actual, exact = LOSS(logits, targets)["lovasz"], compute_sorted_lovasz(logits, targets)
    assert actual.item() == pytest.approx(exact.item(), abs=1 / 256)
    (gradient,), (expected,) = (torch.autograd.grad(loss, logits) for loss in (actual, exact))
    assert (gradient - expected).norm() < 0.02 * expected.norm()


def test_loss_is_zero_without_labels():
    assert [term.item() for term in LOSS(torch.randn(9, 19), torch.full((9,), IGNORED_TARGET)).values()] == [0, 0]


@pytest.mark.parametrize(("name", "is_allowed"), [("building", True), ("pole", True), ("vegetation", False)])
def test_coarse_target_allows_each_of_its_classes(name, is_allowed):
    # The second voxel is confidently vegetation, so that Lovász has a class to count the first against.
    logits = 20.0 * (torch.arange(19) == torch.tensor([[NAMES.index(name)], [NAMES.index("vegetation")]]))
    targets = torch.tensor(
        [TARGETS.code_to_target[encode_class_ids(np.array(28), "nuscenes")], NAMES.index("vegetation")]
    )
    assert [bool(term < 1e-3) for term in LOSS(logits, targets).values()] == [is_allowed, is_allowed]


def test_file_ids_map_to_their_classes():
    class_ids = encode_class_ids(np.array([c.file_id for c in SEMANTICKITTI_CLASSES]), "semantickitti")
    assert TARGETS.code_to_target[class_ids].tolist() == [IGNORED_TARGET, *range(19)]
