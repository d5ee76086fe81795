"""A training run from start to end. Every rank runs `train`."""

import contextlib
import math
import time
from argparse import Namespace
from collections import defaultdict
from typing import Any

import ds_attn
from ds_attn.checkpoints.folder import Checkpoint, Position, list_checkpoints
from ds_attn.config.auto_values import fill_precision
from ds_attn.config.deepspeed_json import DeepSpeedJson, precision_of
from ds_attn.config.section import parse_section
from ds_attn.data.batches import Batch, BatchShape
from ds_attn.data.packed import PackedData
from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.models.decoder import decoder_of
from ds_attn.models.interface import Architecture
from ds_attn.models.stop_tokens import add_stop_tokens
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.train import checks, data, fitting, inputs, resuming, saving, schedule, settings, summary
from ds_attn.train import config as configs
from ds_attn.train.display import Display
from ds_attn.train.feed import Feed
from ds_attn.train.flops import StepFlops, peak_of_this_card
from ds_attn.train.job import Job
from ds_attn.train.launch import choose_device
from ds_attn.train.metrics import Metrics, plot_losses
from ds_attn.train.output import OutputFolder
from ds_attn.train.parameter_groups import keep_vocabulary_from_muon, trained_parameters
from ds_attn.train.reference import Reference


def train(args: Namespace) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    job = Job(args.share_gpu)
    checks.check_started_alike(args)
    output = OutputFolder(args.output) if args.output else job.on_first_rank(OutputFolder.create_unused)
    with job.ending_together(), contextlib.ExitStack() as stack:
        job.on_first_rank(lambda: stack.enter_context(output.locked()))
        checks.check_shared(job, output)
        display = stack.enter_context(contextlib.closing(Display(job.is_first)))
        if job.size > 1:
            display.say(summary.describe_seats(job))
        stack.enter_context(fitting.pointing_to_plan(args))
        run = Run(args, job, output, display)
        with job.deferring_signals():
            if number := run.take_steps():
                return 128 + number
            run.finish()
    return 0


class Run:
    def __init__(self, args: Namespace, job: Job, output: OutputFolder, display: Display) -> None:
        """Checks and loads everything. Only its last lines change what the output folder held."""
        self.args, self.job, self.output, self.display = args, job, output, display
        job.on_first_rank(lambda: output.check_spares(inputs.paths_read(args)))
        start = resuming.find_start(job, output, args)

        config = configs.deepspeed_config(args)
        fill_precision(config, has_bf16=choose_device() > 0)
        configs.settle_batch(config, args, job.size, start.rows_per_step if start else None)
        model, architecture = inputs.read_model(args)
        date = job.on_first_rank(lambda: data.template_date(start))
        self.tokenizer = inputs.load_tokenizer(args, date)
        self.store = data.DataStore(output, start, args.data_cache)
        packed = job.on_first_rank(
            lambda: self._prepare_data(config, architecture), "the preparation of the data"
        )
        self.data = packed.summary
        self.settings = job.on_first_rank(lambda: settings.run_settings(args, model, self.data, date, start))
        self.position = start.position if start else Position()
        self.steps = configs.count_steps(config, args, self.data.train.rows, self.position)
        if start and (notice := settings.check_resumable(start, self.settings, self.steps, args)):
            display.say(notice)

        self._settle_config(config, architecture, start)
        with as_usage_errors():
            self.engine = self._start_engine(model, config)
            display.say(summary.describe_backends(self.engine))
        self.shape = BatchShape(
            self.engine.train_micro_batch_size_per_gpu(),
            self.engine.gradient_accumulation_steps(),
            self.engine.replica_count,
            self.engine.replica_rank,
        )
        self.peak = peak_of_this_card(precision_of(config)) if job.is_first else None
        if self.peak is not None:
            self.peak *= len({seat.card for seat in job.seats})
            decoder, section = decoder_of(self.engine), parse_section(config.get("ds_attn"))
            self.flops = StepFlops(decoder.architecture, section, decoder.lora is not None)
        self.feed = Feed(packed, self.shape, args.seed)
        if self.data.pairs:  # now, while the engine has the weights that the run began with
            folders = [place / self.settings["reference"] for place in self.store.places_of(data.REFERENCE)]
            self.feed.add_reference(
                Reference(folders, self.engine, self.shape, job, display), self.position, self.steps
            )
        resuming.seed_generators(self.engine, args.seed, self.position.step)
        if start:
            display.say(
                resuming.restore(job, self.engine, start, self.shape.rows, was_asked_for=bool(args.resume))
            )
        self.saver = saving.Saver(
            job,
            self.engine,
            self.tokenizer,
            output.checkpoints,
            self.settings,
            self.shape.rows,
            args.keep_checkpoints,
            display.say,
        )

        job.on_first_rank(lambda: output.begin(start))
        if job.is_first:
            self.metrics = Metrics(output.metrics, self.engine.monitor, self.position.step)

    def take_steps(self) -> int:
        """Trains to the last step and returns 0, or to a signal and returns its number."""
        args, position = self.args, self.position
        self.display.say(
            f"Training to step {self.steps:,}, {self.shape.rows} rows a step, into {self.output.path}"
        )
        if position.step == 0:
            self._evaluate()
        batches = self.feed.training(position.rows)
        self.first_step = position.step + 1
        while position.step < self.steps:
            self._step(next(batches))
            if position.step == self.first_step:
                self.display.table(*summary.describe_stages(self.job, self.engine))
            self.saver.look()
            stop = self.job.stop_signal()
            last = position.step == self.steps
            if last or (_is_due(position.step, args.eval_every) and not stop):
                self._evaluate()
            if last or stop or _is_due(position.step, args.save_every):
                self._check_weights()
                self.saver.save(position, in_background=not (last or stop or args.wait_for_saves))
            if stop and not last:
                self.display.say(f"Stopped by a signal after step {position.step}.")
                if args.keep_checkpoints:
                    self.display.say(f"To go on, run again with --output {self.output.path} --resume")
                return stop
        return 0

    def finish(self) -> None:
        output = self.output
        self.display.close()
        with as_usage_errors("The model could not be written: "):
            saving.save_model(
                self.job, self.engine, self.tokenizer, output.staged_model, self.args.merge_lora
            )
        if self.job.is_first:
            output.publish_model()
            self.display.say(plot_losses(output.metrics, output.plot))
            self.store.keep(is_resumable=self.args.keep_checkpoints > 0)
            output.finish()
        self.job.barrier()
        self.display.say(f"Model: {output.path}")

    def _prepare_data(self, config: DeepSpeedJson, architecture: Architecture) -> PackedData:
        preparation = data.plan_preparation(self.args, config, architecture, self.tokenizer, self.output.path)
        self.display.say("\n".join(data.describe_sources(preparation, config, architecture)))
        packed = self.store.packed(preparation, self.display)
        self.display.say("\n".join(packed.summary.describe()))
        return packed

    def _settle_config(
        self, config: DeepSpeedJson, architecture: Architecture, start: Checkpoint | None
    ) -> None:
        """Fills in what depends on the data and the cards."""
        args = self.args
        if self.data.findings.trees:
            configs.turn_on_branches(config)
        configs.settle_optimizer(config, args, architecture.hidden_size, self.steps)
        # Format 1 keeps its optimizer's state only under the settings with which it was saved.
        is_free = not args.deepspeed_config and not (start and start.format_version == 1)
        cards = fitting.cards_of(self.job) if is_free else None
        if cards and (notice := fitting.fit_to_cards(config, args, architecture, self.data.seq_len, cards)):
            self.display.say(notice)
        saved = start.topology if start else None
        with as_usage_errors():
            schedule.settle_schedule(config, architecture, saved, self.job.shares_cards)

    def _start_engine(self, model: dict[str, Any], config: DeepSpeedJson) -> PipelineEngine:
        # Release 0.1 trained spare rows of the vocabulary, and gave them to Muon. Its runs go on so.
        is_old = self.settings["begun_by"] == "0.1"
        module = inputs.build_model(self.args, model, self.tokenizer, config, trains_spare_rows=is_old)
        add_stop_tokens(module, self.data.findings.turn_ends)
        if not is_old:
            keep_vocabulary_from_muon(module)
        trained = trained_parameters(module, decays_all=not self.args.no_decay_on_norms)
        return ds_attn.initialize(model=module, model_parameters=trained, config=config)[0]

    def _step(self, batch: Batch) -> None:
        engine, position = self.engine, self.position
        learning_rate = engine.get_lr()[0]
        began = time.perf_counter()
        loss = float(engine.train_batch(iter(batch)))
        seconds = time.perf_counter() - began
        position.step += 1
        position.rows += self.shape.rows
        position.tokens += batch.tokens
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {loss} at")
        norm, idle = engine.get_global_grad_norm(), engine.idle_shares()
        figures = {name: float(value) for name, value in engine.loss_metrics.items()}
        share = self.peak and self.flops.count(batch.cells["position"]) / (seconds * self.peak)
        words = _in_words(figures) + (f"{share:.1%} of peak FLOP/s  " if share else "")
        self.display.step(position.step, self.steps, loss, batch.tokens / seconds, seconds, words)
        self._record(
            loss=loss,
            learning_rate=learning_rate,
            grad_norm=None if norm is None else float(norm),
            epoch=position.rows / self.data.train.rows,
            tokens=position.tokens,
            tokens_per_second=batch.tokens / seconds,
            share_of_peak_flops=share,
            pairs_per_second=batch.count / seconds if self.data.pairs else None,
            **figures,
            **{f"idle_stage_{stage}": waited for stage, waited in enumerate(idle) if len(idle) > 1},
        )
        # The first step also compiles and connects.
        if len(idle) > 1 and position.step in (self.first_step + 1, self.steps):
            self.display.say(summary.describe_idle(engine.module.schedule, idle))

    def _evaluate(self) -> None:
        sums: dict[str, float] = defaultdict(float)
        count = 0
        for batch in self.feed.held_out():
            loss = self.engine.eval_batch(iter(batch))
            count += batch.count
            for name, mean in {"loss": loss, **self.engine.loss_metrics}.items():
                sums[name] += float(mean) * batch.count
        if count:
            means = {name: total / count for name, total in sums.items()}
            self._record(**{f"held_out_{name}": mean for name, mean in means.items()})
            words = f"held-out loss {means.pop('loss'):.4f}  {_in_words(means)}"
            self.display.say(f"step {self.position.step}  {words.strip()}")

    def _record(self, **values: float | None) -> None:
        if self.job.is_first:
            self.metrics.add(self.position.step, **values)

    def _check_weights(self) -> None:
        # A step's loss comes before its update, so it cannot show what the update did.
        if not all(self.job.gather(saving.has_finite_weights(self.engine), "the step")):
            raise self._diverged("Some weights are not finite after")

    def _diverged(self, what: str) -> UsageError:
        self.saver.finish()
        saved = list_checkpoints(self.output.checkpoints)
        kept = (
            f"{saved[-1]} is intact; resume from it" if saved else "There is no checkpoint yet; start again"
        )
        return UsageError(f"{what} step {self.position.step}. {kept} with a lower --learning-rate.")


def _in_words(figures: dict[str, float]) -> str:
    return "".join(f"{name.replace('_', ' ')} {value:.3f}  " for name, value in figures.items())


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
