"""Each private name of torch that the package uses still exists, and still does what the package relies on."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from accel_asr.utils import torch_private


def test_nested_tensors_are_found_and_mapped():
    first, second = torch.ones(2), torch.zeros(3)
    nested = ({"audio": first, "count": 2}, [None, {"labels": second}])
    assert [id(tensor) for tensor in torch_private.find_tensors(nested)] == [id(first), id(second)]
    assert torch_private.map_tensors(len, nested) == ({"audio": 2, "count": 2}, [None, {"labels": 3}])


def test_copying_tensors_casts_each_as_torch_would():
    sources = [torch.randn(3, 2), torch.randn(5)]
    targets = [torch.empty_like(source, dtype=torch.bfloat16) for source in sources]
    torch_private.copy_tensors(targets, sources)
    assert all(torch.equal(target, source.bfloat16()) for target, source in zip(targets, sources, strict=True))


def test_every_batch_norm_is_recognised_and_no_other_norm():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert torch_private.is_batch_norm(kind(2))
    for kind in (nn.InstanceNorm1d, nn.LayerNorm):
        assert not torch_private.is_batch_norm(kind(2))


def test_a_forward_pre_hook_is_found_while_it_is_registered():
    module = nn.Identity()
    handle = module.register_forward_pre_hook(print)
    assert torch_private.has_forward_pre_hook(module, print)
    assert not torch_private.has_forward_pre_hook(module, repr)
    handle.remove()
    assert not torch_private.has_forward_pre_hook(module, print)


def test_the_buffer_table_holds_empty_buffers_and_writes_through():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", None)
    table = torch_private.buffer_table(module)
    assert table["cache"] is None
    table["running_mean"] = torch.full([2], 7.0)
    assert module.running_mean.tolist() == [7.0, 7.0]


def test_the_persistent_buffers_are_those_of_the_state_dict():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    persistent = [name for name, _ in module.named_buffers() if torch_private.is_persistent_buffer(module, name)]
    assert persistent == list(module.state_dict()) == ["saved"]


def test_a_restored_grad_scaler_grows_when_its_interval_is_over():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    torch_private.restore_grad_scaler(scaler, 8.0, growth_steps=3)
    history = []
    for _ in range(2):
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append(torch_private.read_grad_scaler(scaler))
    assert history == [(8.0, 4), (16.0, 0)]


def test_the_compiler_names_are_programs_to_look_for():
    names = torch_private.cpp_compiler_names()
    assert names and all(isinstance(name, str) for name in names)


@pytest.fixture
def default_compiler_afterwards():
    """`patch` fails on an option that torch has dropped, and restores the others at its end."""
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config

    torch.compiler.reset()
    with (
        dynamo_config.patch(recompile_limit=8, specialize_float=False, optimize_ddp=True),
        shape_config.patch(use_duck_shape=True),
    ):
        yield
    torch.compiler.reset()


def compile_and_count(function):
    """Returns the compiled function, and a list that gains a graph each time that it is compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return torch.compile(function, backend=backend, dynamic=True), graphs


def test_the_configured_compiler_stops_at_the_limit_of_variants(default_compiler_afterwards):
    torch_private.configure_compiler(max_variants=2)
    compiled, graphs = compile_and_count(lambda tensor, factor: tensor * factor)
    for factor in (2.5, 3.5, 4.5):  # each float is a constant, and so needs a variant
        assert compiled(torch.ones(2), factor).tolist() == [factor, factor]
    assert len(graphs) == 2


def test_the_configured_compiler_does_not_tie_sizes_that_happen_to_be_equal(default_compiler_afterwards):
    torch_private.configure_compiler(max_variants=8)
    compiled, graphs = compile_and_count(lambda tensor: tensor + 1)
    compiled(torch.ones(4, 4))
    compiled(torch.ones(3, 5))
    assert len(graphs) == 1


def test_a_failed_compilation_raises_the_compile_error_type(default_compiler_afterwards):
    def broken_backend(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(torch_private.compile_error_type(), match="no compiler"):
        torch.compile(lambda tensor: tensor + 1, backend=broken_backend)(torch.ones(2))


def test_importing_the_module_does_not_load_the_compiler():
    code = "import sys, accel_asr.utils.torch_private; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
