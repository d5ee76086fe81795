"""Building a pipeline layer by layer, and how many bytes of parameters a rank then holds."""

import pytest
import torch

import ds_attn
from ds_attn._deepspeed.parameters import full_shape
from ds_attn.pipeline.module import PipelineModule
from tests.decoder_runs import DECODER, decoder
from tests.own_layers import BASIC, Block, model_of
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.runs import assert_exact, start, train, train_step
from tests.sgd import seed_weights

pytestmark = pytest.mark.distributed


def built(run, **options):
    return PipelineModule(run.specs(), config=run.json(), num_stages=run.stages, loss_fn=run.loss, **options)


def train_built(run):
    def prepare(index, layer):
        seed_weights(layer, "tied_modules.embedding" if index in (0, 6) else str(index))

    return train(run, start(run, built(run, prepare=prepare)))


def test_a_model_that_is_sharded_as_it_is_built_trains_exactly():
    run = DECODER.but(
        specs=decoder(tie_embeddings=True), model_ranks=2, zero=3, clip=0.1, stages=1, replicas=2
    )
    assert_exact(run, train_built)
    assert_exact(run.but(stages=2, model_ranks=1, precision="bf16"), train_built)
    in_host_memory = {"zero_optimization": {"offload_param": {"device": "cpu"}}}
    assert_exact(run.but(stages=2, model_ranks=1, offload=True, config=in_host_memory), train_built)


def first_weights(run):
    torch.manual_seed(3 + torch.distributed.get_rank())
    return whole_weights(start(run, built(run)).module)


def test_weights_depend_on_the_first_ranks_seed_and_on_no_topology():
    run = DECODER.but(specs=decoder(tie_embeddings=True))
    (want,) = run_ranks(1, first_weights, run.but(stages=1))
    assert not torch.equal(want["1.attention.o_proj.weight"], want["3.attention.o_proj.weight"])
    for got in run_ranks(4, first_weights, run.but(model_ranks=2, zero=3)):
        torch.testing.assert_close(got, {name: want[name] for name in got}, rtol=0, atol=0)


def bytes_held(parameters):
    pieces = (
        piece for parameter in parameters for piece in (parameter, getattr(parameter, "ds_tensor", None))
    )
    return sum(piece.nbytes for piece in pieces if piece is not None)


def shares_held(run, by_us):
    """The most that this rank holds, as a share of its stage: while building, between steps, within one."""
    seen, building, working = [], [0], []

    def prepare(_index, layer):
        seen.extend(layer.parameters())
        building.append(bytes_held(seen))

    engine = start(run, built(run, prepare=prepare) if by_us else None)
    parameters = list(engine.module.parameters())
    for parameter in filter(lambda parameter: parameter.requires_grad, parameters):
        parameter.register_hook(lambda _: working.append(bytes_held(parameters)))
    for step in range(2):
        train_step(run, engine, step)
    whole = sum(full_shape(parameter).numel() * 4 for parameter in parameters)
    return [held / whole for held in (max(building), bytes_held(parameters), max(working))]


def freeze_the_first_halves(model):
    for layer in model.modules():
        if isinstance(layer, Block):
            layer.up.requires_grad_(False)


@pytest.mark.parametrize("by_us", [True, False])
def test_zero3_holds_half_of_a_stage_on_each_of_two_replicas(by_us):
    no_prefetch = {"zero_optimization": {"stage3_prefetch_bucket_size": 0}}
    run = BASIC.but(specs=model_of(*[Block] * 22), replicas=2, zero=3, accumulation=3, config=no_prefetch)
    run = run if by_us else run.but(interval=1, before=freeze_the_first_halves)
    for building, resting, working in run_ranks(4, shares_held, run, by_us):
        assert 0.5 <= resting < 0.52
        assert max(building, working) < 0.65  # half, and one of the twelve layers


def refusals(run):
    def refused(message, model=None, **config):
        with pytest.raises(ValueError, match=message):
            ds_attn.initialize(model=model or built(run), config=run.json() | config)

    with pytest.raises(ValueError, match=r'num_stages is 2, but .* "pipeline\.stages" is 1'):
        built(run.but(config={"pipeline": {"stages": 1}}))
    with pytest.raises(ValueError, match="must divide the number of ranks, which is 2"):
        built(run.but(stages=3))
    with pytest.raises(ValueError, match="from 1 to the 6 layers, not 7"):
        built(run.but(stages=7))
    refused(r'"zero_optimization\.stage" differs', built(run.but(zero=3)))
    refused('grad_accum_dtype.*"stage": 1', bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    refused("must divide the number of ranks", ds_attn={"tensor_parallel_size": 2})
    refused(r'"ds_attn\.sequence_parallel_size" is 2', ds_attn={"sequence_parallel_size": 2})
    refused(
        "zero_quantized_gradients.*Remove it",
        zero_optimization={"stage": 3, "zero_quantized_gradients": True},
    )
    refused('"torch_autocast" in float16.*bfloat16', torch_autocast={"enabled": True, "dtype": "float16"})


def test_what_cannot_work_is_refused_with_the_keys():
    run_ranks(2, refusals, BASIC)


def after_unequal_stages(run):
    start(BASIC.but(specs=model_of(Block, Block, torch.tanh, torch.sin), zero=3))
    return train(run, start(run))


def test_a_zero3_engine_can_follow_one_whose_stages_were_unequal():
    assert_exact(BASIC.but(stages=0, replicas=2, zero=3), after_unequal_stages)


def layers_by_rank(run):
    return [name for name, _ in built(run).named_children() if name.isdigit()]


def test_the_configs_partition_and_seeds_are_obeyed():
    run = BASIC.but(config={"pipeline": {"partition": "type:Embed|Head", "seed_layers": True}})
    first, second = run_ranks(2, layers_by_rank, run)
    assert first + second == list("012345")
    assert (first[0], second[-1]) == ("0", "5")


def called_directly(run):
    engine = start(run, built(run))
    train_step(run, engine, 0)
    want = inputs = run.batch(0)[0]
    for index in engine.module.layer_indices:
        want = engine.module.layer(index)(want)
    return engine.module(inputs), want


def test_a_module_of_several_chunks_never_runs_only_some_of_its_layers():
    run = DECODER.but(schedule="interleaved")
    ((got, want),) = run_ranks(1, called_directly, run.but(stages=1))
    torch.testing.assert_close(got, want)
    with pytest.raises(AssertionError, match=r"Call ds_attn\.initialize in place of"):
        run_ranks(2, called_directly, run.but(stock=True))
