import ast
import copy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parametrizations

import refseg_fast
from refseg_fast import nn, reference
from refseg_fast.reference import twin
from tests.models.test_models import IMAGE_INDEX, PARENTS, TOKENS, VARIANTS, images, tiny
from tests.parity import assert_agree, make_sensitive, outputs_and_gradients

REFERENCE = Path(reference.__file__).parent
MODELS = pytest.mark.parametrize("name", ["vlt", "lscm"])


def inputs():
    return images(), TOKENS, PARENTS, IMAGE_INDEX


def test_the_reference_imports_torch_alone():
    imported = set()
    for path in REFERENCE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level + (node.module or ""))
    packages = {name.split(".")[0] for name in imported if not name.startswith("refseg_fast.reference")}
    assert packages - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_a_twin_runs_none_of_the_fast_code(name, changes):
    model, files, profile = twin(tiny(name, **changes)), set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        outputs_and_gradients(model, inputs(), {})
    finally:
        sys.setprofile(profile)
    package = Path(refseg_fast.__file__).parent
    assert {Path(file).parent for file in files if Path(file).is_relative_to(package)} == {REFERENCE}


@MODELS
def test_a_twin_shares_what_is_saved_and_no_other_buffer(name):
    model = tiny(name)
    ours, theirs = (m.state_dict(keep_vars=True) for m in (model, twin(model)))
    assert [(key, id(value)) for key, value in ours.items()] == [(k, id(v)) for k, v in theirs.items()]
    expected = twin(model.eval())(*inputs())
    for key, buffer in model.named_buffers():
        if key not in ours:
            buffer.fill_(torch.nan)
    torch.testing.assert_close(twin(model)(*inputs()), expected)


@MODELS
def test_a_twin_starts_in_the_originals_mode_and_then_has_its_own(name):
    model = tiny(name)
    model.backbone.frozen = True
    training, evaluating = twin(model.train()), twin(model.eval())
    assert training.training and not training.backbone.network.training
    assert not any(module.training for module in evaluating.modules())
    evaluating.train()
    assert evaluating.text.training and not evaluating.backbone.network.training
    assert not any(module.training for module in model.modules())


@MODELS
def test_a_twin_follows_a_later_change_of_dtype(name):
    model = tiny(name)
    reference_model = twin(model)
    model.double()
    assert_agree([model(*inputs())], [reference_model(*inputs())], 1e-9)


@MODELS
def test_the_backbone_runs_once_per_image(name):
    model, batches = twin(tiny(name).eval()), []
    model.backbone.network.register_forward_pre_hook(lambda _, arguments: batches.append(len(arguments[0])))
    shared, paired = model(*inputs()), model(images()[IMAGE_INDEX], TOKENS, PARENTS)
    assert batches == [2, 4]
    torch.testing.assert_close(shared, paired)


@MODELS
def test_stride_and_autocast(name):
    model = tiny(name)
    exact = model(*inputs(), stride=4)
    with torch.autocast("cpu", torch.bfloat16):
        found = twin(model)(*inputs(), stride=4)
    assert (found.shape, found.dtype) == (exact.shape, torch.float32)
    assert (found - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_the_host_reads_no_value(name, changes):
    """A meta tensor has no value to read. A read would stall a GPU, and fail in a CUDA graph."""
    model = twin(tiny(name, **changes).to("meta"))
    assert model(*(tensor.to("meta") for tensor in inputs())).shape[2:] == images().shape[2:]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("vlt", {"layers": 1}), ("lscm", {"levels": 2, "graph_layers": "adaptive"})],
    ids=str,
)
def test_only_the_rnn_breaks_a_compiled_graph(name, changes):
    model = twin(tiny(name, **changes))
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        found = torch.compile(model, backend="eager", fullgraph=True)(*inputs())
    torch.testing.assert_close(found, model(*inputs()))


class UsersModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"balance": nn.QueryBalance(4)})
        self.scale = 3

    def forward(self, queries):
        return self.parts["balance"](queries, queries) * self.scale


def test_a_users_model_keeps_its_own_code_around_our_modules():
    model, queries = UsersModel(), torch.randn(2, 3, 4)
    for result in (twin(model), twin(twin(model)), copy.deepcopy(twin(model))):
        assert type(result) is UsersModel
        assert type(result.parts["balance"]) is reference.vlt.QueryBalance
        torch.testing.assert_close(result(queries), model(queries))
    assert type(model.parts["balance"]) is nn.QueryBalance


def test_a_parametrised_tensor_of_our_own_module():
    torch.manual_seed(0)
    module, levels = nn.DualPathFusion(4), [torch.randn(2, 4, 3, 3) for _ in range(2)]
    make_sensitive(module, levels)
    parametrizations.weight_norm(module, "gains")
    assert_agree(*(outputs_and_gradients(m, (levels,), {}) for m in (module, twin(module))), 1e-4)


def test_a_twin_is_never_the_fast_code_in_disguise():
    class Renamed(nn.QueryBalance):
        pass

    class Changed(nn.QueryBalance):
        def forward(self, queries):
            return super().forward(queries, queries)

    assert type(twin(Renamed(4))) is reference.vlt.QueryBalance
    with pytest.raises(TypeError, match="Changed has a forward of its own"):
        twin(Changed(4))
    with pytest.raises(TypeError, match="compiled or patched"):
        twin(torch.compile(UsersModel(), backend="eager"))
