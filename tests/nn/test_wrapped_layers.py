"""A layer that a user wraps, hooks or replaces acts as it does in the reference's plain torch code."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from refseg_fast import nn
from refseg_fast.models import build_model
from refseg_fast.models.lscm.level import ConcatFusion
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.reference import twin
from tests.models.test_models import IMAGE_INDEX, PARENTS, TOKENS, images, tiny
from tests.nn.test_modules import MODULES, Example
from tests.parity import assert_agree, assert_matches_reference, make_sensitive, outputs_and_gradients

WEIGHTED = (torch.nn.Linear, torch.nn.Conv2d)
LAYERS = (*WEIGHTED, torch.nn.BatchNorm2d)


def with_frozen_resnet(name, **changes):
    config = tiny(name, **changes).config
    backbone = dataclasses.replace(config.backbone, name="resnet10t", frozen=True)
    return build_model(dataclasses.replace(config, backbone=backbone, image_size=64), 10)


MODELS = {
    "vlt": lambda: tiny("vlt", layers=1),
    "vlt_resnet": lambda: with_frozen_resnet("vlt", layers=1, stride=16, maps="linear", queries="words"),
    "vlt_convolutions": lambda: tiny("vlt", attention=False, channels=16),
    "lscm": lambda: tiny("lscm", levels=2),
    "lscm_resnet": lambda: with_frozen_resnet(
        "lscm", levels=2, stride=16, output_features="vision", level_fusion="concat"
    ),
    "lscm_concat_gated": lambda: tiny("lscm", levels=2, fusion="concat", level_fusion="gated"),
}


class Case:
    """A module or model and a call of it. With `dense`, no word is padded and no image is shared."""

    def __init__(self, name, dense=False, dtype=None):
        if name in MODULES:
            example = Example(name)
            self.module, self.tolerance = example.module, 1e-3
            self.arguments, self.options = example.call()
            if dense:
                self.options = {}
        else:
            # Among a model's many ReLUs, float32 rounding would flip one, and its gradient with it.
            self.module, self.tolerance = MODELS[name]().to(dtype or torch.float64), 1e-7
            pictures, self.options = images(self.module.config.image_size), {}
            self.arguments = (pictures, TOKENS, PARENTS, IMAGE_INDEX)
            if dense:
                self.arguments = (pictures, TOKENS[1:3].clamp_min(2), PARENTS[1:3], torch.arange(2))
        make_sensitive(self.module, *self.arguments, **self.options)
        # Whatever the module keeps from one call to the next is now filled.
        self.predict(self.module)

    def layers(self, kinds=LAYERS):
        return [name for name, layer in self.module.named_modules() if isinstance(layer, kinds)]

    def predict(self, module):
        with torch.no_grad():
            return module.eval()(*self.arguments, **self.options)

    def differentiate(self, module):
        return outputs_and_gradients(module.train(), self.arguments, self.options)

    def assert_predicts_as_the_reference(self, module):
        found = self.predict(module)
        assert_agree([found], [self.predict(twin(module))], self.tolerance)
        return found

    def assert_trains_as_the_reference(self, module):
        found = self.differentiate(module)
        assert_agree(found, self.differentiate(twin(module)), self.tolerance)
        return found

    def differs(self, found, original):
        return (found - original).abs().max() > 3 * self.tolerance * original.abs().max()


EVERYTHING = pytest.mark.parametrize("name", [*MODULES, *MODELS])


@contextlib.contextmanager
def naming(layer):
    try:
        yield
    except Exception as error:
        error.add_note(f"at {layer}")
        raise


def bend(tensor):
    """Not linear, so that no norm undoes it and no rewrite can move it, and not zero at zero."""
    return tensor + torch.sin(2 * tensor + 1) / 2


def shake(tensor):
    return tensor * (0.5 + torch.rand_like(tensor))


def hook(layer):
    layer.register_forward_hook(lambda _, __, output: bend(output))


def pre_hook(layer):
    layer.register_forward_pre_hook(lambda _, inputs: bend(inputs[0]))


def pruning(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    # As an optimiser's step does. `layer.weight` is stale until the layer is called.
    layer.weight_orig.data.copy_(shake(layer.weight_orig))


def weight_norm(layer):
    parametrizations.weight_norm(layer, dim=0 if layer.weight.dim() > 1 else None)
    direction = layer.parametrizations.weight.original1
    direction.data.copy_(shake(direction))


def subclass(layer):
    stock = next(kind for kind in LAYERS if isinstance(layer, kind))

    class Bent(stock):
        def forward(self, features):
            return bend(super().forward(features))

    layer.__class__ = Bent


CHANGES = pytest.mark.parametrize("change", [hook, pre_hook, pruning, weight_norm, subclass])


def with_lora(module, layers):
    peft = pytest.importorskip("peft")
    # A pattern, as a list would also match names by their endings. With B at zero, A would get no gradient.
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules="|".join(layers), init_lora_weights=False)
    return peft.get_peft_model(module, config)


@EVERYTHING
def test_lora_trains_on_every_layer_and_merges(name):
    case = Case(name)
    layers, original = case.layers(WEIGHTED), case.predict(case.module)
    adapted = with_lora(case.module, layers)
    assert case.differs(case.assert_predicts_as_the_reference(adapted), original)

    adapters = [key for key, parameter in adapted.named_parameters() if parameter.requires_grad]
    assert len(adapters) == 2 * len(layers)
    gradients = case.assert_trains_as_the_reference(adapted)[-len(adapters) :]
    assert [key for key, gradient in zip(adapters, gradients, strict=True) if not gradient.any()] == []

    unmerged = case.predict(adapted)
    assert_agree([case.predict(adapted.merge_and_unload())], [unmerged], case.tolerance)


@pytest.mark.parametrize("name", MODULES)
def test_lora_on_one_layer_at_a_time(name):
    case = Case(name)
    for layer in case.layers(WEIGHTED):
        with naming(layer):
            adapted = with_lora(copy.deepcopy(case.module), [layer])
            case.assert_predicts_as_the_reference(adapted)
            assert all(gradient.any() for gradient in case.assert_trains_as_the_reference(adapted)[-2:])


@CHANGES
@EVERYTHING
def test_a_change_to_every_layer(name, change):
    case = Case(name)
    original = case.predict(case.module)
    for layer in case.layers():
        change(case.module.get_submodule(layer))
    assert case.differs(case.assert_predicts_as_the_reference(case.module), original)
    case.assert_trains_as_the_reference(case.module)


@CHANGES
@pytest.mark.parametrize("name", MODULES)
def test_a_change_to_one_layer_at_a_time(name, change):
    """A rewrite that spans several layers must look at each of them."""
    case = Case(name)
    for layer in case.layers():
        with naming(layer):
            module = copy.deepcopy(case.module)
            change(module.get_submodule(layer))
            case.assert_predicts_as_the_reference(module)
            case.assert_trains_as_the_reference(module)


@pytest.mark.parametrize("name", MODELS)
def test_a_hook_on_one_layer_of_a_model_at_a_time(name):
    case = Case(name)
    original = case.predict(case.module)
    for layer in case.layers():
        if layer.startswith("level_heads"):  # They run in training alone.
            continue
        target = case.module.get_submodule(layer)
        with naming(layer), target.register_forward_hook(lambda _, __, output: bend(output)):
            assert case.differs(case.assert_predicts_as_the_reference(case.module), original)


def watch(case, module, run):
    """What each layer's pre-hook and hook saw. A linear layer's pixels may be `[B,N,C]` or `[B,H,W,C]`."""
    seen, handles = {}, []

    def note(key, layer, tensor):
        tensor = tensor.detach().clone()
        seen.setdefault(key, []).append(
            tensor.flatten(0, -2) if isinstance(layer, torch.nn.Linear) else tensor
        )

    for name in case.layers():
        layer = module.get_submodule(name)
        handles += [
            layer.register_forward_pre_hook(lambda m, inputs, name=name: note(f"{name} input", m, *inputs)),
            layer.register_forward_hook(lambda m, _, output, name=name: note(f"{name} output", m, output)),
        ]
    run(module)
    for handle in handles:
        handle.remove()
    return seen


@pytest.mark.parametrize("training", [False, True])
@EVERYTHING
def test_hooks_see_the_papers_inputs_and_outputs(name, training):
    case = Case(name, dense=True)
    run = case.differentiate if training else case.predict
    found, expected = watch(case, case.module, run), watch(case, twin(case.module), run)
    assert found.keys() == expected.keys()
    if training:
        assert len(found) == 2 * len(case.layers())
    for key in expected:
        with naming(key):
            assert len(found[key]) == len(expected[key]), "as many calls, and none again in the backward pass"
            assert_agree(found[key], expected[key], case.tolerance)


@EVERYTHING
def test_a_global_hook_fires_on_every_layer(name):
    case, called = Case(name), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: called.add(layer)):
        case.differentiate(case.module)
    assert [layer for layer in case.layers() if case.module.get_submodule(layer) not in called] == []


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize(
    "name",
    [name for name in (*MODULES, *MODELS) if name not in ("dual_path", "mask_decoder", "vlt_convolutions")],
)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float16, 0.2), (torch.qint8, 2)], ids=str)
def test_dynamic_quantisation(name, dtype, share):
    # An input's range sets its quantisation, and padded words would be part of that range.
    case = Case(name, dense=True, dtype=torch.float32)
    original = case.predict(case.module)
    quantised = torch.ao.quantization.quantize_dynamic(case.module, {torch.nn.Linear}, dtype)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in quantised.modules())
    found, expected = case.predict(quantised), case.predict(twin(quantised))
    # With integers, rounding moves a few inputs to the next one, and later layers spread the difference.
    assert (found - expected).norm() < share * (original - expected).norm()
    assert (found - original).norm() > 0.2 * (original - expected).norm()


@pytest.mark.parametrize("training", [False, True])
@EVERYTHING
def test_functional_call_with_other_weights(name, training):
    case = Case(name)
    module = case.module.train(training)
    other = copy.deepcopy(module)
    for parameter in other.parameters():
        parameter.data.copy_(shake(parameter))
    for key, parameter in other.named_parameters():
        if key.startswith("level_heads") and not training:
            parameter.requires_grad_(False)

    class WithOtherWeights(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.other = other

        def forward(self, *arguments, **options):
            return torch.func.functional_call(module, other.state_dict(keep_vars=True), arguments, options)

    # The backward pass runs after the module has its own weights back.
    found, expected = (
        outputs_and_gradients(form, case.arguments, case.options)
        for form in (WithOtherWeights(), twin(other))
    )
    assert_agree(found, expected, case.tolerance)
    assert case.differs(found[0], module(*case.arguments, **case.options))


@pytest.mark.parametrize("tensors", ["parameters", "buffers"])
@EVERYTHING
def test_writes_through_data(name, tensors):
    case = Case(name)
    original, saved = case.predict(case.module), case.module.state_dict()
    written = [
        tensor
        for key, tensor in getattr(case.module, f"named_{tensors}")()
        if key in saved and tensor.is_floating_point()
    ]
    for tensor in written:
        tensor.data.copy_(shake(tensor))
    assert case.differs(case.assert_predicts_as_the_reference(case.module), original) == bool(written)
    case.assert_trains_as_the_reference(case.module)


def test_query_generation_takes_words_of_another_width():
    torch.manual_seed(0)
    module = nn.QueryGeneration(12, (5, 6), 9, word_channels=7)
    assert module.key_projection.weight.shape == module.value_projection.weight.shape == (12, 7)
    vision, words = torch.randn(2, 12, 5, 6), torch.randn(2, 4, 7, requires_grad=True)
    word_mask = torch.tensor([[True] * 4, [True, True, False, False]])
    assert module(vision, words, word_mask=word_mask).shape == (2, 9, 12)
    assert_matches_reference(module, vision, words, word_mask=word_mask, tolerance=1e-4)


@pytest.mark.parametrize("name", ["vlt", "lscm", "lscm_concat_gated"])
def test_a_hook_on_one_of_our_modules_within_a_model(name):
    """A model runs some of them in two stages, which would pass their `forward` by."""
    case = Case(name)
    original = case.predict(case.module)
    kinds = (nn.QueryGeneration, nn.MutanFusion, nn.LinguisticContext, nn.DualPathFusion, nn.MaskDecoder)
    for layer in case.layers((*kinds, ConcatFusion, ConvBlock)):
        target = case.module.get_submodule(layer)
        with naming(layer), target.register_forward_hook(lambda _, __, output: bend(output)):
            assert case.differs(case.assert_predicts_as_the_reference(case.module), original)
