"""State that must not leak: between engines, from a step that raised, and past `destroy`."""

import gc
import time
import warnings
import weakref

import deepspeed
import pytest
import torch

import ds_attn
from ds_attn.runtime.checkpointing import CheckpointSettings
from tests.decoder_runs import DECODER
from tests.own_layers import BASIC, TIED, Block, model_of
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.routed import SMALL_BUCKETS
from tests.runs import assert_all_exact, build, start, train, train_step
from tests.sgd import PlainPipeline, difference, plain_update, seed_weights, update_error

pytestmark = pytest.mark.distributed

PLAIN = BASIC.but(stages=0, replicas=2, clip=0.1)


def with_a_teacher(run):
    student = start(run)
    other = BASIC.but(stages=0, replicas=2, zero=3) if run.stages else BASIC
    teacher = start(other.but(config={"activation_checkpointing": {"cpu_checkpointing": True}}))
    train_step(other, teacher, 0)
    seen = []
    student.module.register_forward_pre_hook(lambda *_: seen.append(CheckpointSettings.current()))
    result = train(run, student)
    assert set(seen) == {student._checkpointing}
    return result


def test_a_later_engine_does_not_change_an_earlier_one():
    assert_all_exact([PLAIN, PLAIN.but(zero=2), BASIC.but(clip=0.1)], with_a_teacher)


def growing_batches(run):
    updates = []
    for zero in range(4):
        engine = start(run.but(zero=zero))
        before = whole_weights(engine.module)
        for step, accumulation in enumerate((2, 3, 1, 3)):
            engine.set_train_batch_size(2 * accumulation)
            train_step(run.but(accumulation=accumulation), engine, step)
        assert (engine.global_steps, engine.global_samples) == (4, 18)
        updates.append(difference(whole_weights(engine.module), before))
    if not run.stages:
        inputs, labels = run.batch(0)
        engine.backward(run.loss(engine(inputs), labels))
        engine.step()
        with pytest.raises(ValueError, match="cannot change after 1 of a step's 3"):
            engine.set_train_batch_size(4)
    return updates


@pytest.mark.parametrize("stages", [0, 1])
def test_the_batch_size_changes_between_steps(stages):
    run = PLAIN.but(stages=stages, clip=0.0)
    steps = [
        [batch for replica in range(2) for batch in run.but(accumulation=count).micro_batches(step, replica)]
        for step, count in enumerate((2, 3, 1, 3))
    ]
    want = plain_update(seed_weights(PlainPipeline(run.specs())), steps, run.loss, lr=run.rate)
    assert update_error([one for own in run_ranks(2, growing_batches, run) for one in own], want) <= 1e-5


class Failing(Block):
    """Raises in the second micro-batch of the phase that it is armed for."""

    armed, calls = None, 0

    def forward(self, hidden):
        self.fail("forward")
        hidden = super().forward(hidden)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.fail("backward"))
        return hidden

    def fail(self, phase):
        if self.armed == phase:
            self.calls += 1
            if self.calls == 2:
                raise torch.OutOfMemoryError(phase)


def after_broken_steps(run):
    engine = start(run)
    failing = engine.module.get_submodule("2")
    for phase in ("forward", "backward"):
        failing.armed, failing.calls = phase, 0
        with pytest.raises(torch.OutOfMemoryError, match=phase):
            train_step(run, engine, 7)
        if phase == "forward" and not run.stages:  # the first micro-batch still counts, until it is dropped
            engine.discard_step()
    failing.armed = None
    if run.stages:
        with pytest.raises(StopIteration):
            engine.train_batch(iter(run.micro_batches(7, 0)[:2]))
    return train(run, engine)


@pytest.mark.parametrize("stages", [0, 1])
def test_nothing_is_left_of_a_step_that_raised(stages):
    timed = SMALL_BUCKETS | {"wall_clock_breakdown": True}
    run = PLAIN.but(
        specs=model_of(Block, Failing, Block, tied=True), stages=stages, accumulation=3, config=timed
    )
    runs = [run.but(zero=zero) for zero in range(4)] + [run.but(zero=zero, offload=True) for zero in (2, 3)]
    assert_all_exact(runs, after_broken_steps)


def is_freed(reference):
    """Other threads may hold it for a moment: gloo's keep a tensor, and the watch looks at a frame."""
    for pause in (0, 0.1, 1):
        time.sleep(pause)
        gc.collect()
        if reference() is None:
            return True
    return False


def destroyed_engines_are_freed(runs):
    for run in runs:
        model = build(run)
        engine, optimizer, *_ = ds_attn.initialize(model=model, config=run.json())
        train_step(run, engine, 0)
        settings, reference = engine._checkpointing, weakref.ref(engine)
        engine.destroy()
        del engine
        assert is_freed(reference), run
        assert CheckpointSettings.current() is not settings
        reference = weakref.ref(optimizer)
        del optimizer, _
        assert is_freed(reference), run


def test_a_destroyed_engine_is_freed_while_its_model_lives():
    runs = [
        TIED.but(stages=stages, replicas=2, zero=zero, precision="bf16")
        for stages in (0, 1)
        for zero in range(4)
    ]
    run_ranks(2, destroyed_engines_are_freed, runs)


def saving_weights(folder):
    gathering = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}}
    for run in (BASIC.but(zero=3, config=gathering), DECODER.but(stages=0, model_ranks=2)):
        with pytest.raises(RuntimeError, match=r"save_checkpoint.* or ds_attn\.pipeline\.save_pretrained"):
            start(run).save_16bit_model(folder)
    engine = start(BASIC.but(stages=1, replicas=2, zero=3, config=gathering))
    engine.save_16bit_model(folder)
    return whole_weights(engine.module)


def test_save_16bit_model_writes_all_or_names_what_works(tmp_path):
    weights, _ = run_ranks(2, saving_weights, tmp_path)
    torch.testing.assert_close(dict(torch.load(tmp_path / "pytorch_model.bin")), weights)


def in_place_of_deepspeeds(run):
    deepspeed.initialize = ds_attn.initialize
    return train(run, deepspeed.initialize(model=build(run), config=run.json())[0])


def test_ours_can_be_put_in_the_place_of_deepspeeds_initialize():
    assert_all_exact([BASIC.but(clip=0.1)], in_place_of_deepspeeds)


def ranks_and_sizes(run):
    engine = start(run)
    engine.set_train_micro_batch_size(3)
    group = engine.get_sequence_parallel_group()
    return (
        engine.get_data_parallel_rank(),
        engine.get_tensor_parallel_rank(),
        group.size(),
        engine.train_batch_size(),
    )


def test_the_getters_describe_our_ranks():
    run = DECODER.but(stages=1, model_ranks=2, sequence_ranks=2)
    assert run_ranks(4, ranks_and_sizes, run) == [(0, rank % 2, 2, 3 * run.accumulation) for rank in range(4)]


def complaints(run):
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            start(run)
    except ValueError as error:
        return [str(error)]
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def complaints_of_each(runs):
    return list(map(complaints, runs))


def test_keys_that_would_do_nothing_are_named():
    cases = {
        '"pipeline.stages" will do nothing': PLAIN.but(config={"pipeline": {"stages": 2}}),
        '"ds_attn.schedule" will do nothing': PLAIN.but(config={"ds_attn": {"schedule": "zbv"}}),
        '"ds_attn.tensor_parallel_size" splits none': BASIC.but(stages=0, model_ranks=2),
        '"flops_profiler.enabled" will do nothing': BASIC.but(config={"flops_profiler": {"enabled": True}}),
        '"tensor_parallel.autotp_size" cannot': BASIC.but(config={"tensor_parallel": {"autotp_size": 2}}),
    }
    first, _ = run_ranks(2, complaints_of_each, [*cases.values(), DECODER.but(stages=1, model_ranks=2)])
    assert [[text[: len(start)] for text in own] for start, own in zip(cases, first, strict=False)] == [
        [start] for start in cases
    ]
    assert first[-1] == []
