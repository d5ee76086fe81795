"""`StepGradients` under ZeRO 1 to 3.

ZeRO fills its buckets in the order in which gradients arrive, and trusts that all replicas fill theirs alike.
We stand between its hooks and its buckets, and hand it the same parameters in one order on every replica.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from ds_attn._deepspeed.gradients import StepGradients
from ds_attn._deepspeed.optimizers import holding_still
from ds_attn._deepspeed.parameters import full_shape
from ds_attn._deepspeed.ties import Tie
from ds_attn.parallel.census import Totals


class ZeroGradients(StepGradients):
    """A round is what ZeRO reduces at one go: a backward pass, or under ZeRO-1 a whole step.

    A tied gradient is held back whole, summed over the stages, and handed over in the step's last round.
    Overflow checks, offloading and sharding then see nothing but the sum.
    """

    def __init__(self, engine: DeepSpeedEngine, ties: Sequence[Tie]) -> None:
        super().__init__(engine, ties)
        self.zero = zero = engine.optimizer
        self.parameters = dict.fromkeys(self.trained())
        self.held: dict[Tensor, Tensor | None] = {tie.parameter: None for tie in ties}  # tied gradients
        self.used: set[Tensor] = set()  # in this step, on this rank
        self.handed: set[Tensor] = set()  # in this round
        self.elsewhere: Collection[Tensor] = ()  # what this round leaves out
        self.out_of_reach: Collection[Tensor] = ()  # what belongs to other chunks
        self.places: dict[Tensor, int] = {}  # how late each gradient has arrived, where the order can change
        self.rounds = 0
        self.is_open = not engine.pipeline_parallelism  # if not, gradients wait in `.grad`
        self.sum_dtype = engine.get_data_types()[1]
        self._take = zero.reduce_independent_p_g_buckets_and_remove_grads
        self._reduce = zero.independent_gradient_partition_epilogue
        self._update = zero.step
        zero.reduce_independent_p_g_buckets_and_remove_grads = self._on_gradient
        zero.independent_gradient_partition_epilogue = self._end_round
        zero.step = self._step

    def _on_gradient(self, parameter: Tensor, *_: int) -> None:
        is_ready = getattr(parameter, "ds_grad_is_ready", True)  # DeepSpeed's tiled layers say when
        if not self.is_open or not is_ready or self.gradient_of(parameter) is None:
            return
        if parameter in self.held:
            self._hold(parameter)
        elif parameter in self.handed:
            raise RuntimeError(
                f'"{self.engine.param_names[parameter]}" got a second gradient in one backward pass, '
                "after ZeRO had taken the first. If reentrant checkpoints share it, use ds_attn.checkpoint."
            )
        else:
            self.arrive(parameter)

    def _hold(self, parameter: Tensor) -> None:
        if (gradient := self.gradient_of(parameter)) is not None:
            self.set_gradient(parameter, None)
            self.used.add(parameter)
            held, gradient = self.held[parameter], gradient.to_dense()
            self.held[parameter] = gradient.to(self.sum_dtype) if held is None else held.add_(gradient)

    def hand_over(self, parameter: Tensor, gradient: Tensor | None = None) -> None:
        """Give ZeRO the parameter's own gradient, or else `gradient`, or else zeros."""
        if (own := self.gradient_of(parameter)) is not None:
            self.used.add(parameter)
            gradient = own.to_dense() if own.is_sparse else None
        elif gradient is None:
            gradient = self._zeros(parameter, parameter.dtype)
        if gradient is not None:
            self.set_gradient(parameter, gradient)
        self.handed.add(parameter)
        self.take(parameter)

    def _zeros(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros(full_shape(parameter), dtype=dtype, device=self.engine.device)

    def is_due(self, parameter: Tensor) -> bool:
        waits = parameter in self.handed or parameter in self.held or parameter in self.elsewhere
        return parameter.requires_grad and not waits

    def _end_round(self) -> None:
        self.hand_over_the_rest()
        self._close()

    def _close(self) -> None:
        others = (one for one in (*self.elsewhere, *self.held) if one not in self.handed)
        waiting = {parameter: parameter.grad for parameter in others if parameter.grad is not None}
        for parameter in waiting:  # ZeRO would take any `.grad` for one that it has reduced
            parameter.grad = None
        self._reduce()
        for parameter, gradient in waiting.items():
            self.set_gradient(parameter, gradient)
        self.rounds += 1
        self.start_round()

    def start_round(self) -> None:
        self.handed.clear()

    @contextlib.contextmanager
    def backward_pass(self, elsewhere: Collection[Tensor], is_last: bool) -> Iterator[None]:
        # Some versions of ZeRO reset a share in the first round and offload it in the last, if it is in them.
        self.elsewhere = () if is_last or not self.rounds else elsewhere
        self.out_of_reach = elsewhere
        self.zero.set_gradient_accumulation_boundary(is_last)
        self.zero.clear_backward_seen_flag()
        self.zero.backward_prologue()
        self.is_open = True
        yield
        reduces = self.engine.zero_optimization_partition_gradients()
        if reduces:  # now, since another replica may be waiting inside its pass for what this one still holds
            self.hand_over_the_rest()
        if not is_last:  # that round stays open for the tied gradients
            if reduces:
                self._close()
            self.zero.backward_epilogue()
            self.is_open = False

    def finish(self) -> None:
        if not self.engine.zero_optimization_partition_gradients():
            self.hand_over_the_rest()
        for _, parameter, group, _ in self.ties:
            if parameter.requires_grad:
                self._hold(parameter)
                held, self.held[parameter] = self.held[parameter], None
                total = self._zeros(parameter, self.sum_dtype) if held is None else held.contiguous()
                dist.all_reduce(total, group=group)
                if parameter in self.parameters:
                    self.clear_share(parameter)
                    self.hand_over(parameter, total)
        self._close()
        self.zero.backward_epilogue()
        self.is_open = False

    def _step(self, closure: None = None) -> None:
        if not self.rounds:  # nothing has been reduced since the last step, or since `discard`
            self.zero.set_gradient_accumulation_boundary(True)
            self._end_round()
        totals = self.take_census(self.shares(), self.used, self.places)
        # The step's one wait for the device. With the norm on the host, ZeRO's tests of it add none.
        self.norm = torch.tensor(math.sqrt(totals.squares))
        self.end_step(totals)
        with holding_still(self.zero, [one for one in self.parameters if not totals.is_used(one)]):
            self._update(closure)

    def offloaded_norms(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter in self.parameters:
            if (norm := self.zero.norm_for_param_grads.get(self.zero.get_param_id(parameter))) is not None:
                yield parameter, torch.as_tensor(norm, dtype=torch.float32, device=self.engine.device)

    def has_taken_some(self) -> bool:
        return self.rounds > 0

    def discard(self) -> None:
        super().discard()
        zero = self.zero
        zero.zero_grad()
        zero._backward_hook_state.backward_active_depth = 0
        zero.clear_backward_seen_flag()
        self.held = dict.fromkeys(self.held)
        self.used.clear()
        self.rounds, self.is_open = 0, not self.engine.pipeline_parallelism
        self.start_round()

    def end_step(self, totals: Totals) -> None:
        """Get ready for the next step, just before this one's update."""
        self.used.clear()
        self.rounds = 0

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        raise NotImplementedError

    def arrive(self, parameter: Tensor) -> None:
        """Hand the gradient over, now or when its turn comes."""
        raise NotImplementedError

    def hand_over_the_rest(self) -> None:
        raise NotImplementedError

    def clear_share(self, parameter: Tensor) -> None:
        """For a gradient that missed the first round, which DeepSpeed 0.19 would add to the last step's."""
        raise NotImplementedError

    def take(self, parameter: Tensor) -> None:
        """Do what ZeRO's hook would have done."""
        raise NotImplementedError

    def shares(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with this rank's part of its averaged gradient, or with that part's norm."""
        raise NotImplementedError


class Bf16Gradients(StepGradients):
    """ZeRO-1 in bf16 with fp32 sums and no stages, where DeepSpeed reduces all gradients at once."""

    def __init__(self, engine: DeepSpeedEngine, ties: Sequence[Tie]) -> None:
        super().__init__(engine, ties)
        self._used: set[Tensor] = set()
        self.hooks = [one.register_post_accumulate_grad_hook(self._used.add) for one in self.trained()]
        self._update, engine.optimizer.step = engine.optimizer.step, self._step

    def _step(self, closure: None = None) -> None:
        totals = self.take_census((), self._used, {})
        unused = [one for one in self.trained() if one not in self._used and not totals.is_used(one)]
        self._used.clear()
        for flags in self.engine.optimizer.fp32_groups_has_gradients:
            flags[:] = [True] * len(flags)  # or its norm would leave out what only other replicas have used
        with holding_still(self.engine.optimizer, unused):
            self._update(closure)

    def discard(self) -> None:
        super().discard()
        self._used.clear()
        self.engine.optimizer.zero_grad()
