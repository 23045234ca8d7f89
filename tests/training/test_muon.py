import copy

import pytest
import torch
from torch import nn

from refseg_fast.training.objective import build_optimizer
from refseg_fast.training.recipe import Recipe

RECIPE = Recipe(optimizer="muon", learning_rate=0.01, weight_decay=0.5)


def layers():
    torch.manual_seed(0)
    wide, tall, narrow = nn.Linear(40, 16), nn.Linear(16, 40), nn.Linear(40, 2, bias=False)
    model = nn.ModuleList(
        [wide, copy.deepcopy(wide), tall, nn.Conv2d(4, 16, 3), narrow, nn.Embedding(20, 20)]
    )
    return model.to(memory_format=torch.channels_last)


def draw_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape, generator=generator))


def test_it_is_torchs_muon_on_matrices_and_adamw_on_the_rest():
    model = layers()
    optimizer, start = build_optimizer(model, RECIPE), copy.deepcopy(model.state_dict())
    flat = {
        name: nn.Parameter(p.detach().reshape(len(p), -1).clone()) for name, p in model.named_parameters()
    }
    large = [flat[f"{number}.weight"] for number in range(4)]
    rest = [p for name, p in flat.items() if name.endswith("bias") or name == "5.weight"]
    oracles = [
        torch.optim.Muon(large, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([flat["4.weight"]], 0.01, weight_decay=0.5),
        torch.optim.AdamW(rest, 0.01, weight_decay=0),
    ]
    for step in range(4):
        draw_gradients(model, step)
        for name, parameter in model.named_parameters():
            flat[name].grad = parameter.grad.reshape(flat[name].shape).clone()
        for each in (optimizer, *oracles):
            each.step()
    for name, parameter in model.named_parameters():
        expected = flat[name].view(parameter.shape)
        # torch's iteration is in bfloat16.
        assert (parameter - expected).norm() < 0.03 * (expected - start[name]).norm(), name


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_s_overflow_is_skipped_and_its_scale_undone(unscales_first):
    plain, scaled = layers(), layers()
    optimizers, scaler = [build_optimizer(m, RECIPE) for m in (plain, scaled)], torch.amp.GradScaler("cpu")
    for step in range(4):
        draw_gradients(scaled, step)
        for parameter in scaled.parameters():
            parameter.grad = scaler.scale(parameter.grad)
        if step == 1:
            scaled[0].weight.grad[0, 0] = torch.inf
        else:
            draw_gradients(plain, step)
            optimizers[0].step()
        if unscales_first:
            scaler.unscale_(optimizers[1])
        scaler.step(optimizers[1])
        scaler.update()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())
