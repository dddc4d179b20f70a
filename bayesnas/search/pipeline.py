"""From a model with choices, and batches, to the candidates that are worth keeping."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from torch import nn

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.quota import Quota
from bayesnas.engine.cycle import Cycle
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.length import usual_epochs
from bayesnas.engine.observer import CycleReport, Observer, State
from bayesnas.engine.policies import FixedPenalty, MeetBudget, PenaltyPolicy
from bayesnas.engine.rounds import Calibration, PenalisedFit
from bayesnas.engine.scoring import reported
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.engine.workload import Customs, Judged, Workload
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.choice import named_choices
from bayesnas.models.links import Layout
from bayesnas.models.options import Options
from bayesnas.models.spaces import SPACES
from bayesnas.models.supernet import Supernet
from bayesnas.modules import check_module, copy_model
from bayesnas.runs.drawing import draw_cells
from bayesnas.search.budgeted import BudgetedNetwork, budgeted_cells, network_to_train
from bayesnas.search.candidates import Candidates
from bayesnas.search.input_scale import match_inputs
from bayesnas.search.output_scale import match_outputs
from bayesnas.search.packing import Packing
from bayesnas.search.result import AllCandidates, SearchResult
from bayesnas.search.settings import OWN_FINETUNE, OWN_LEAST_STEPS, USUAL_EPOCHS, SearchSettings
from bayesnas.task import Batch, Batches, Figures

BOLDNESS = 3.0  # new layers have nothing to lose by longer steps
WIDTHS_ROOM = 2  # where widths are cut next, the choices may fill this many budgets
FINETUNE_BEFORE_WIDTHS = 0.2


class Search:
    """Making one refuses a model, batches or a budget that cannot be used."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: SearchSettings,
        hardware: Hardware,
        customs: Customs | None = None,
        data: Layout | None = None,
    ) -> None:
        """`data` are those of the network to train, if they are not the supernet's."""
        settings.check_for_choices()
        hardware.seed(settings.seed)
        check_module(model)
        Options(model)  # a mistake in the choices would look like one in the batches
        ours = isinstance(model, FoundNetwork)
        self.work = work = Workload(model, batches, hardware, customs or Customs(), ours)
        if settings.safeguards:
            work.join_for_norms()
        # Without labels, the model with all its candidates gives the targets.
        self.teacher = None if work.task.labelled else copy_model(work.model).eval()
        self.set_aside = _set_aside_kept(work.model, settings)
        if ours:
            settings.check_for_cells()
        self.settings, self.epochs = settings, settings.epochs or _epochs(work, ours)
        usual = 0 if ours else OWN_FINETUNE
        self._finetune = usual if settings.finetune is None else settings.finetune
        settings = replace(settings, epochs=self.epochs)
        if settings.widths:  # cutting them is then the fine-tuning
            epochs = max(round((1 - self._finetune) * self.epochs), 1)
            settings, self._finetune = replace(settings, epochs=epochs), FINETUNE_BEFORE_WIDTHS
        self.supernet = Supernet(work.model)
        work.place(self.supernet)
        self.options, tempers = self.supernet.options, settings.lambda_ is None
        if tempers and self.teacher is None:
            self.supernet.balance()
        self.trainer = trainer = Trainer(
            self.supernet, work.batches, settings, hardware, work.task, replays=settings.cuda_graphs
        )
        self._calibration = Calibration(trainer, settings.curvature_samples)
        self.parts = Candidates(
            self.supernet, self._calibration, settings.curvature, folding=tempers
        )
        self.prior = prior = self.parts.prior

        self.cells: Architecture | None = None
        self.limits = self._limits(work.model, data, hardware)
        self._dense_sizes = self._sizes()
        self._before: Judged | None = None
        self._runners_up: dict[str, dict[str, float]] = {name: {} for name in self.options.edges}
        policy: PenaltyPolicy = (
            self._meet_budget() if tempers else FixedPenalty(prior, settings, settings.gate_lr)
        )
        end = round((1 - self._finetune) * trainer.total)
        self._fit = PenalisedFit(
            trainer, prior, policy, self.parts.shrink, settings.warmup * end, end, settings.cycles
        )
        self.cycle = Cycle(
            prior, self.parts, policy, settings.cycles, fit=self._fit_round, share=hardware.share
        )
        trainer.saved |= {"cycle": self.cycle, "cycle.controller": policy}
        self._begin()
        if work.customs.score is not None:
            self._judge()  # so that a wrong one is refused now

    def run(self, observer: Observer) -> SearchResult:
        trainer, prior = self.trainer, self.prior
        trainer.observer = observer
        if (state := observer.restore()) is not None:
            self._load(state)
        for report in self.cycle.run():
            self._note_runners_up(report)
            self._report(report)
            observer.expect(self._fit.stretches(self.cycle.done, self._step_cost))
            trainer.save()
        if self.settings.lambda_ is not None:  # the published algorithm has no quotas
            prior.alive = prior.tidy(self.options.per_choice().best(prior.variance(), prior.alive))
            self.supernet.remove(prior.alive)
            trainer.follow()
        trainer.train()
        if not self._finetune:
            self._calibration.refresh_norms(self._calibration.draw(0))
        trainer.hardware.share(self.supernet.buffers())

        chosen: dict[str, list[str]] = {name: [] for name in self.options.edges}
        for option in self._variances():
            chosen[option[0]].append(self.options.labels[option])
        sizes = self._sizes() if self.cells else self.budgeted.counted(prior.alive)
        before, after = self._before, self._judge()
        return SearchResult(
            self._handed_back(),
            chosen,
            self.architecture(),
            sizes["params"],
            sizes["macs"],
            score=after and after.score,
            dense=AllCandidates(**self._dense_sizes, score=before and before.score),
            verdict=self.work.verdict(before, after),
            runners_up=self._runners_up,
        )

    def architecture(self) -> Architecture | None:
        return self.cells and self.cells.keeping(self._variances())

    def _limits(self, model: nn.Module, data: Layout | None, hardware: Hardware) -> list[Limit]:
        settings, budget = self.settings, self.settings.budget.given()
        if isinstance(model, FoundNetwork):
            self.cells = network_to_train(model.architecture, data, settings)
            device = hardware.device if "latency" in budget else "meta"
            self.budgeted = budgeted_cells(self.cells, self.options, device)
            usual = SPACES[self.cells.space].usual_params(self._sizes()["params"])
            budget = budget or ({"params": usual} if usual else {})
        elif settings.network.given():
            raise UserError("network is for the built-in spaces: a budget bounds your own model.")
        else:
            example = self.work.task.for_inference(self.work.example)
            self.budgeted = BudgetedNetwork(copy_model(model), example, self.options)
        return self.budgeted.limits(budget, self.prior, settings, hardware)

    def _meet_budget(self) -> MeetBudget:
        prior, limits, decisions = self.prior, self.limits, self.options.decisions()
        if self.settings.widths:
            order = self.budgeted.costs.macs.costs.argsort(descending=True, stable=True)
            self.cheapest = prior.skeleton(order)
            limits = [
                replace(x, target=max(WIDTHS_ROOM * x.target, x.size(self.cheapest)))
                for x in limits
            ]
        quotas = self._quotas(limits)
        weightless = self.options.weightless(self.settings.weightless)
        packs = limits and self.settings.fan_in is None
        packing = Packing(prior, decisions, limits, weightless) if packs and decisions else None
        return MeetBudget(prior, limits, self.settings.pull, quotas, packing)

    def _quotas(self, limits: list[Limit]) -> list[Quota]:
        # No budget puts a price on operations without weights, and a short search overrates them.
        quotas = [self.options.weightless(self.settings.weightless), self.options.per_choice()]
        if self.settings.fan_in is not None:
            quotas.append(self.options.per_node(self.settings.fan_in))
        elif limits:
            # Or the nodes that learn first take the whole budget, and the rest only copy them.
            share = min(limit.share(self.prior.alive) for limit in limits)
            quotas.append(self.options.even_nodes(share, int(quotas[0].most.sum())))
        return [quota for quota in quotas if len(quota.most)]

    def _begin(self) -> None:
        settings, trainer, supernet = self.settings, self.trainer, self.supernet
        decay, warm = cosine(0, trainer.total), self._fit.start
        # Gates that learn before the weights do favour shortcuts.
        gates = Descent(
            trainable(supernet.gate, "gate"),
            sgd(settings, lr=settings.gate_lr, weight_decay=0),
            lambda step: decay(step) * (step >= warm),
        )
        # The built-in spaces have kernels and learning rates of their own.
        guards, guard = not self.cells and self.work.guards(settings), None
        optimizer = sgd(settings, weight_decay=0) if guards else sgd(settings)
        named = trainable(supernet.model, "model")
        descents = [self.work.descent(named, optimizer, decay, trainer.total)] if named else []
        descents.append(gates)
        if guards:
            scores = self.work.on_training_data(supernet, self._calibration.draw(0))
            guard = self.work.guard(descents, settings, scores, BOLDNESS)
            task, example = self.work.task, self.work.example
            if guard and task.labelled:
                match_inputs(supernet.model, task, example, guard)
            if guard and scores.chance is not None and not scores.chance.beaten:
                match_outputs(supernet.model, task, example, scores.chance.variance, guard)
        mixed = trainer.hardware.mixed
        context = nullcontext() if self.cells else substitutes_for(supernet, autocast=mixed)
        objective = trainer.figures if self.teacher is None else self._imitation
        trainer.begin(Stage(self.work.batches, objective, descents, context, guard))

    def _imitation(self, batch: Batch) -> Figures:
        assert self.teacher is not None
        return self.work.task.imitating(self.supernet, self.teacher, batch)

    def _fit_round(self, number: int) -> None:
        self._fit(number)
        if number == 1:
            self._before = self._judge()

    def _step_cost(self, cycles: int) -> float:
        """As the candidates fall along the schedule to about one for each choice."""
        choices, left = len(self.options.edges), (1 - cycles / self.cycle.rounds) ** 2
        return choices + left * (len(self.options.all) - choices)

    def _load(self, state: State) -> None:
        self.supernet.remove(state["cycle.prior.alive"])
        self.trainer.follow()
        self.trainer.load(state)
        self.trainer.load_stage(state)

    def _handed_back(self) -> nn.Module:
        model = self.work.placed_as_given(self.supernet.ungated())
        for _, choice in named_choices(model, decided=True):
            choice.decided = False
        return model

    def _judge(self) -> Judged | None:
        return self.work.judge(self.supernet, self._handed_back, self.teacher)

    def _sizes(self) -> dict[str, int]:
        return self.budgeted.sizes(self.prior.alive)

    def _variances(self) -> dict[tuple[str, str], float]:
        """Of the options that are alive."""
        rows = zip(self.options.all, self.prior.alive, self.prior.variance().tolist(), strict=False)
        return {option: variance for option, alive, variance in rows if alive}

    def _note_runners_up(self, report: CycleReport) -> None:
        """A gate's variance at zero temperature, on the scale of its effect, is its curvature."""
        rows = zip(self.options.all, report.curvature.tolist(), report.measured, strict=False)
        measured = {option: curvature for option, curvature, was_alive in rows if was_alive}
        kept = self.options.kept(report.alive)
        for option in sorted(measured.keys() - kept, key=lambda option: (measured[option], option)):
            name, label = option.decision, self.options.labels[option]
            best = max(worth for rival, worth in measured.items() if rival.decision == name)
            self._runners_up[name] = {label: measured[option] / (best or 1)} | self._runners_up[
                name
            ]

    def _report(self, report: CycleReport) -> None:
        observer, step = self.trainer.observer, self.trainer.step
        sizes = {**self._sizes(), "operations": len(self._variances())}
        observer.scalars(step, report.scalars(self.options.group_names()))
        observer.scalars(step, {f"size/{name}": size for name, size in sizes.items()})
        if architecture := self.architecture():
            observer.figure(step, "cell", partial(draw_cells, architecture))
        scores = self.work.evaluate(self.supernet, self.teacher) if observer.wants_scores else None
        line = f"{sizes['operations']} operations, {sizes['params']:,} parameters"
        observer.log(f"cycle {report.cycle}: {line}{reported(observer, step, scores)}")


def _set_aside_kept(model: nn.Module, settings: SearchSettings) -> set[tuple[str, str]]:
    """Returns their options."""
    if settings.keep and isinstance(model, FoundNetwork):
        raise UserError("keep is for the choices in your own model, not for a built-in space.")
    kept = settings.kept_among([name for name, _ in named_choices(model)])
    for name, choice in named_choices(model):
        choice.decided = name in kept
    return {(name, key) for name, c in named_choices(model, decided=True) for key in c.candidates}


def _epochs(work: Workload, built_in: bool) -> int:
    if built_in:
        return usual_epochs(USUAL_EPOCHS, 0, len(work.batches), 0)
    macs = count_macs(work.model, work.task.for_inference(work.example)) * work.example.samples
    return usual_epochs(USUAL_EPOCHS, OWN_LEAST_STEPS, len(work.batches), macs)
