"""The fast models, compiled by torch.compile's default backend, against the eager reference."""

import pytest
import torch

from refseg_fast.reference import twin
from tests.models.test_models import IMAGE_INDEX, PARENTS, TOKENS, images, tiny
from tests.parity import assert_agree, make_sensitive, outputs_and_gradients


@pytest.mark.parametrize(("name", "changes"), [("vlt", {"layers": 1}), ("lscm", {"levels": 2})], ids=str)
def test_a_compiled_model_matches_the_reference(name, changes):
    model, inputs = tiny(name, **changes), (images(), TOKENS, PARENTS, IMAGE_INDEX)
    # Stock layers, whose backward would only lengthen the compilation.
    model.backbone.requires_grad_(False).eval()
    make_sensitive(model, *inputs)
    graphs = []

    def inductor(graph, example_inputs):
        graphs.append(graph)
        # Inductor's own loops as scalar code, which g++ compiles far sooner. Our operators are called alike.
        return torch._inductor.compile(graph, example_inputs, {"cpp.simdlen": 1, "cpp.vec_isa_ok": False})

    torch.compiler.reset()
    found = outputs_and_gradients(torch.compile(model, backend=inductor, dynamic=False), inputs, {})
    assert any("refseg_fast" in str(node.target) for graph in graphs for node in graph.graph.nodes)
    assert_agree(found, outputs_and_gradients(twin(model), inputs, {}), 2e-3)
