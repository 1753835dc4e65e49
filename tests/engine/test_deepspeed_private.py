"""Each private name of DeepSpeed that the engine uses still exists, and still does what the engine relies on.

No launcher is needed, since ZeRO also runs on one rank. The checks run in one child process, because DeepSpeed keeps
its process group in global state that other tests must not find.
"""

import importlib.util
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

from tests.launching import ENVIRONMENT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")

INPUTS = torch.arange(6.0).reshape(2, 3)


def join_as_the_only_rank(store_file):
    os.environ.update(ENVIRONMENT, DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    from accel_asr.engine import deepspeed_private

    deepspeed_private.disable_shared_memory_transport()
    torch.distributed.init_process_group("gloo", init_method=f"file://{store_file}", rank=0, world_size=1)


@pytest.fixture(scope="module")
def in_child(tmp_path_factory):
    """Calls a function in the child process, and raises here what it raises there."""
    store_file = tmp_path_factory.mktemp("deepspeed") / "store"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(join_as_the_only_rank, store_file).result()
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def build_model():
    """Returns a linear layer, and an optimizer with one group for its weight and one for its bias."""
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return model, torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr=0.1)


def start_zero(stage):
    """Returns DeepSpeed's engine for `build_model`, and the torch optimizer inside it."""
    import deepspeed

    model, optimizer = build_model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1e6,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, optimizer


def take_step(engine, loss_factor=1.0):
    engine.backward(engine(INPUTS).square().sum() * loss_factor)
    engine.step()


def check_a_step(stage):
    from deepspeed.utils import safe_get_full_optimizer_state

    from accel_asr.engine import deepspeed_private

    plain, plain_optimizer = build_model()
    plain(INPUTS).square().sum().backward()
    plain_norm = float(torch.nn.utils.get_total_norm([plain.weight.grad, plain.bias.grad]))
    plain_optimizer.step()

    engine, optimizer = start_zero(stage)
    take_step(engine)
    assert deepspeed_private.read_gradient_norm(engine.optimizer) == pytest.approx(plain_norm)
    assert set(deepspeed_private.flat_partitions(engine.optimizer, stage)) == set(optimizer.state)
    deepspeed_private.link_optimizer_state(engine.optimizer, stage)
    for parameter, expected in zip(engine.module.parameters(), plain.parameters(), strict=True):
        assert deepspeed_private.is_sharded(parameter) == (stage == 3)
        torch.testing.assert_close(deepspeed_private.local_shard(parameter).flatten(), expected.flatten())
        moment = safe_get_full_optimizer_state(parameter, "exp_avg")
        torch.testing.assert_close(moment, plain_optimizer.state[expected]["exp_avg"])


def check_loss_scaling(stage):
    from accel_asr.engine import deepspeed_private

    engine, _ = start_zero(stage)
    scaler = deepspeed_private.install_loss_scaler(engine.optimizer)
    scaler.restore((8.0, 1999))
    take_step(engine)
    assert math.isfinite(deepspeed_private.read_gradient_norm(engine.optimizer))
    assert scaler.read() == (16.0, 0)
    take_step(engine, loss_factor=math.inf)
    assert math.isnan(deepspeed_private.read_gradient_norm(engine.optimizer))
    assert scaler.read() == (8.0, 0)


def check_that_no_transport_is_built():
    from deepspeed.comm.torch import build_shm_op

    assert build_shm_op() is None


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_norm_the_weights_and_the_moments_of_a_step_are_those_of_plain_torch(in_child, stage):
    in_child(check_a_step, stage)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_tells_the_loss_scaler_of_good_and_of_skipped_steps(in_child, stage):
    in_child(check_loss_scaling, stage)


def test_the_shared_memory_transport_is_not_compiled(in_child):
    in_child(check_that_no_transport_is_built)
