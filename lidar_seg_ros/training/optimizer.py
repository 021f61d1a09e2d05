"""Muon for the convolution weights, and AdamW for all other parameters."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_VARIANCE_DECAY = 0.99
# Muon's quintic Newton-Schulz polynomial. Five iterations move singular values over 0.002 of the norm to about 1.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates, for [offset, in, out] weights.

    torch's Muon takes only 2-D weights and works in bfloat16, which most CPUs emulate slowly.
    """

    # GradScaler then passes `found_inf` as a device tensor, instead of synchronizing to read it.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Apply unscaled gradients. After an overflow they count as zero."""
        (group,) = self.param_groups
        weights = group["params"]
        gradients = [weight.grad for weight in weights]
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            torch._foreach_mul_([gradient.nan_to_num_() for gradient in gradients], (found_inf == 0).float())
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)

        indices_by_width = defaultdict(list)
        for index, weight in enumerate(weights):
            indices_by_width[weight.shape[2]].append(index)
        for indices in indices_by_width.values():
            directions = [gradients[index].flatten(0, 1) for index in indices]
            whiteners = _compute_inverse_roots(torch.stack([direction.T @ direction for direction in directions]))
            for index, direction, whitener in zip(indices, directions, whiteners, strict=True):
                # 0.2 * sqrt(rows) gives the update the RMS of a typical Adam step.
                step_size = group["lr"] * 0.2 * max(direction.shape) ** 0.5
                decay = 1 - group["lr"] * group["weight_decay"]
                weights[index].view_as(direction).addmm_(direction, whitener, beta=decay, alpha=-step_size)


def _compute_inverse_roots(grams: Tensor) -> Tensor:
    """Approximate gram ** -0.5 for (batch, n, n) Gram matrices, without amplifying near-null directions.

    The iteration runs on the small Gram matrix, not on the tall weight matrix, and never synchronizes with the host.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    identity = torch.eye(grams.shape[1], device=grams.device)
    traces = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-30
    grams = grams / traces + 1e-6 * identity  # rounding must not leave a negative eigenvalue, which would diverge
    roots = identity * traces.rsqrt()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
        roots = roots @ polynomial
        grams = polynomial @ grams @ polynomial
    return roots


class MuonAdam:
    """Both optimizers behind one loss scaler, with a state of named tensors for checkpoints."""

    def __init__(self, network: nn.Module, weight_decay: float, scales_loss: bool) -> None:
        self._parameters = dict(network.named_parameters())
        parameters = list(self._parameters.values())
        self._muon = Muon([parameter for parameter in parameters if parameter.ndim == 3], weight_decay)
        adam_groups = [
            {"params": [parameter for parameter in parameters if parameter.ndim == 2], "weight_decay": weight_decay},
            {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(adam_groups, betas=(_MOMENTUM, _VARIANCE_DECAY), fused=True)
        self.scaler = torch.amp.GradScaler(parameters[0].device.type, enabled=scales_loss)
        self._moments: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            state = (self._muon if parameter.ndim == 3 else self._adam).state[parameter]
            state["exp_avg"] = self._moments[f"momentum.{name}"] = torch.zeros_like(parameter)
            if parameter.ndim < 3:
                state["exp_avg_sq"] = self._moments[f"variance.{name}"] = torch.zeros_like(parameter)
                state["step"] = parameter.new_zeros(())

    def step(self, learning_rate: float) -> None:
        """Apply and clear the gradients of a loss that went through `scaler.scale`."""
        for optimizer in (self._muon, self._adam):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            self.scaler.unscale_(optimizer)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def get_state(self) -> dict[str, Tensor]:
        scaler_state = self.scaler.state_dict()
        return self._moments | {
            "adam_steps": next(iter(self._adam.state.values()))["step"],
            "loss_scale": torch.tensor(scaler_state.get("scale", 1.0)),
            "loss_scale_age": torch.tensor(scaler_state.get("_growth_tracker", 0)),
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, moment in self._moments.items():
            moment.copy_(state[name])
        for adam_state in self._adam.state.values():
            adam_state["step"].copy_(state["adam_steps"])
        if state["loss_scale"] > 1:  # 1 if the checkpoint is from a back end without loss scaling
            scaler_state = {"scale": float(state["loss_scale"]), "_growth_tracker": int(state["loss_scale_age"])}
            self.scaler.load_state_dict(self.scaler.state_dict() | scaler_state)
