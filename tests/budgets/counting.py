"""Counts a training step's launches, bytes and activations on fake cuda tensors, in bfloat16.

    python -m tests.budgets.counting MODEL IMAGES [paper|base]     prints our counts and the reference's

These are counts and not timings. A launch moves each of its tensors once. The recurrent layer and the
optimizer, which both sides share, are left out.
"""

import collections
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refseg_fast.models import build_model, model_preset
from refseg_fast.ops import backend_for
from refseg_fast.ops.registry import BACKENDS
from refseg_fast.reference import twin
from refseg_fast.training.objective import summed_loss
from refseg_fast.training.recipe import Recipe
from tests.base_standin import base_model, with_batched_text
from tests.triton_backend.recording import recording

NO_LAUNCH = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "detach",
}
WAITS = {"_local_scalar_dense", "nonzero", "is_nonzero"}


def size_of(tensor):
    return tensor.element_size() * math.prod(
        n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step
    )


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


class Counter(TorchDispatchMode):
    def __init__(self, triton_launches):
        super().__init__()
        self.triton_launches, self.backends, self.waits = triton_launches, {}, 0
        self.launches, self.bytes = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        if function.namespace == "refseg_fast":
            return self.run_kernel(name, arguments)
        results = function(*arguments, **(options or {}))
        if name.startswith("convolution"):  # As cuDNN gives them, which is not here to be asked.
            results = tree_map_only(torch.Tensor, channels_last, results)
        tensors = [t for t in tree_leaves((arguments, options, results)) if torch.is_tensor(t)]
        self.waits += name in WAITS or (name == "_to_copy" and arguments[0].is_cuda and results.is_cpu)
        if not (function.is_view or name in NO_LAUNCH or function.namespace == "prim") and any(
            t.is_cuda for t in tensors
        ):
            launches, further_bytes = self.in_torch(name, arguments, results)
            self.add(name, launches, sum(map(size_of, tensors)) + further_bytes)
        return results

    def run_kernel(self, name, arguments):
        """Runs the backend's own Python, so that its copies and sums count as well as its launches."""
        self.backends[name] = arguments[-1]
        with self:
            results = BACKENDS[arguments[-1]].kernel(name)(*arguments[:-1])
        for launch in self.triton_launches:
            self.add(name, 1, sum(map(size_of, launch.tensors)))
        self.triton_launches.clear()
        return results

    @staticmethod
    def in_torch(name, arguments, results):
        """How many kernels torch launches for a call, and what they move beyond its inputs and results."""
        if name == "convolution" and arguments[2] is not None:
            return 2, 2 * size_of(results)
        if name == "convolution_backward":
            return sum(arguments[-1]), 0
        if name == "native_batch_norm" and arguments[5]:
            return 3, size_of(arguments[0])
        if name == "native_batch_norm_backward":
            return 2, 2 * size_of(arguments[0])
        if name == "_foreach_copy_":
            # A launch takes 64 pairs, or 320 blocks of 65,536 values. Returned targets are not moved again.
            blocks = sum(-(-t.numel() // 65_536) for t in arguments[0])
            return -(-len(arguments[0]) // 64) + blocks // 320, -sum(map(size_of, tree_leaves(results or [])))
        return 1, 0

    def add(self, name, launches, size):
        self.launches[name] += launches
        self.bytes[name] += size


@contextlib.contextmanager
def pretended_card():
    def recurrent(layer, vectors):
        return F.linear(vectors, layer.weight_ih_l0[: layer.hidden_size]), None

    def attention(queries, keys, values, *_, **__):
        return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, None, True)[0]

    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: False, is_bf16_supported=lambda *_, **__: True),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch.object(torch.nn.GRU, "forward", recurrent),
        mock.patch.object(torch.nn.LSTM, "forward", recurrent),
        mock.patch.object(F, "scaled_dot_product_attention", attention),
        mock.patch.object(BACKENDS["triton"], "needs_trial", False),
        torch.backends.cudnn.flags(enabled=False),
        torch.autograd.set_multithreading_enabled(False),
        recording(device_type="cuda") as launches,
    ):
        yield launches


def to_fake_card(model):
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda", memory_format=layout)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            table = module._parameters if is_parameter else module._buffers
            table[name] = torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
    return model


def count_step(model, recipe, inputs, masks, launches, presence):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with Counter(launches) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(*inputs, stride=recipe.loss_stride)
            loss = summed_loss(logits, masks, recipe, presence=presence)
        with mock.patch.dict(os.environ, PRETEND_CARD="1"):
            loss.backward()
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage()._cdata, None)
    return {
        "launches": counter.launches.total(),
        "bytes": counter.bytes.total(),
        "activations": sum(storage.nbytes() for storage in kept.values()),
        "waits": counter.waits,
        "backends": counter.backends,
        "launches by operator": dict(counter.launches.most_common()),
        "bytes by operator": dict(counter.bytes.most_common()),
    }


def count_both(name, images, preset="paper"):
    config, counts = model_preset(name, preset), {}
    recipe, side = Recipe(**config.architecture.preset(preset)["recipe"]), config.image_size
    # The twin reads a pretrained text encoder's special tokens.
    with torch.device("cpu" if preset == "base" else "meta"):
        ours, theirs = (base_model(name) if preset == "base" else build_model(config, 1000) for _ in range(2))
        forms = {"ours": ours, "reference": with_batched_text(twin(theirs))}
    with pretended_card() as launches, FakeTensorMode():
        pictures = torch.empty(images, side, side, 3, dtype=torch.uint8, device="cuda").permute(0, 3, 1, 2)
        tokens = torch.empty(images, config.text.max_words, dtype=torch.long, device="cuda")
        masks, image_index = pictures.new_empty(images, side, side), tokens.new_empty(images)
        for form, model in forms.items():
            inputs = (pictures, tokens, tokens, image_index if form == "ours" else None)
            counts[form] = count_step(
                to_fake_card(model), recipe, inputs, masks, launches, config.additions.presence
            )
        calls = config.architecture.operator_calls(config, masks.new_empty(0, dtype=torch.bfloat16))
        counts["announced"] = {operator: backend_for(operator, *inputs) for operator, inputs in calls.items()}
    return counts


def counted(name, images, preset="paper"):
    """From a process of its own, which has the pretended card and no real one."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("pretend_card.cpp")
        subprocess.run(
            ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library],
            check=True,
        )
        environment = os.environ | {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", __spec__.name, name, str(images), preset]
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


if __name__ == "__main__":
    count = count_both if "libcuda" in os.environ.get("LD_PRELOAD", "") else counted
    print(json.dumps(count(sys.argv[1], int(sys.argv[2]), *sys.argv[3:]), indent=1))
