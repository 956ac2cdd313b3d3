"""Ways to train, compared on each split over seeds. Each reports its setting that is best on held-out data.

Splits never choose together: in leave-one-out, one split's sources are another's target.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from ctaod_core.metrics.intervals import over_seeds
from ctaod_platform.gains import paired_gain
from ctaod_platform.points import Points
from ctaod_platform.search import Search
from ctaod_platform.spaces import Point, grid, integer_settings
from ctaod_platform.split_plan import SplitPlan
from ctaod_platform.split_specs import SplitSpec
from ctaod_platform.split_study_specs import RowSpec
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.split_trials import SplitTrial
from ctaod_platform.study import Study, Summary

_POINTS_A_ROUND = 4  # a sampler proposes so many for each split, whose models then train side by side


class SplitComparison:
    def __init__(self, job: str, plan: SplitPlan, budget: int | None = None) -> None:
        """With a `budget`, Optuna proposes that many points for the last row, in place of its grid."""
        self._job, self.plan, spec = job, plan, plan.spec
        self.rows, self._budget = spec.all_rows(), budget
        self._judge = "mAP" if spec.validation == "oracle" else "held_out_mAP"
        # A sampled row's first point is never trained; with it, bad input fails before anything else is.
        models = [
            plan.checked_training(plan.recipe(split, row, next(grid(row.search)), 0)).model.key
            for split in spec.splits
            for row in self.rows
        ]
        scoring = [
            (split.name, plan.streams[split.name].key, split.miss_rate.plain()) for split in spec.splits
        ]
        deciding = (
            [row.plain() for row in self.rows],
            plan.seeds,
            spec.validation,
            spec.run.plain(),
            budget is None,
        )
        self._key = stage_key("study", job, spec.name, models, scoring, *deciding, plan.device)
        self._samplers = {
            split.name: Points(
                self.rows[-1].search,
                integer_settings(spec.fields_of(self.rows[-1])),
                budget,
                plan.store,
                f"studies/{self._key}/points-{split.name}.json",
                objectives=(self._judge,),
            )
            for split in spec.splits
            if budget
        }

    def study(self) -> Study:
        known = {trial.id: trial for trial in self._listed_trials()}
        expected = [trial.stream for trial in known.values()]
        for split in self.plan.spec.splits if self._budget else ():
            sampler = self._samplers[split.name]
            expected += [split.name] * sampler.budget * len(self.plan.seeds)
            known |= {
                t.id: t for point in sampler.known for t in self.plan.trials(split, self.rows[-1], point)
            }
        return Study(
            job=self._job,
            id=self._key,
            plan=self.plan,
            search=Search(self.plan.store, self._rounds),
            known_trials=list(known.values()),
            expected_streams=expected,
            conclude=self._conclusion,
            selection=self.plan.spec.validation,
            kind="splits",
        )

    def chosen(self, split: SplitSpec, row: RowSpec, search: Search) -> Point | None:
        """None if every candidate has a failed seed."""
        scores = [
            (fmean(search.results[trial.id]["metrics"][self._judge] for trial in trials), point)
            for point in self._points(split, row)
            if search.all_finished(trials := self.plan.trials(split, row, point))
        ]
        return max(scores, key=lambda scored: scored[0])[1] if scores else None

    def _is_sampled(self, row: RowSpec) -> bool:
        return bool(self._budget) and row is self.rows[-1]

    def _points(self, split: SplitSpec, row: RowSpec) -> list[Point]:
        return self._samplers[split.name].asked if self._is_sampled(row) else list(grid(row.search))

    def _listed_trials(self) -> Iterator[SplitTrial]:
        for split in self.plan.spec.splits:
            for row in self.rows:
                for point in () if self._is_sampled(row) else grid(row.search):
                    yield from self.plan.trials(split, row, point)

    def _rounds(self, search: Search) -> Iterator[Sequence[Any]]:
        proposals = [
            self._samplers[split.name].trials(partial(self.plan.trials, split, self.rows[-1]), search)
            for split in self.plan.spec.splits
            if self._budget
        ]

        def proposed() -> list[Any]:
            return [
                trial for own in proposals for trial in islice(own, _POINTS_A_ROUND * len(self.plan.seeds))
            ]

        yield [*self._listed_trials(), *proposed()]
        while trials := proposed():
            yield trials

    def _conclusion(self, search: Search) -> Summary:
        splits = [self._split_summary(split, search) for split in self.plan.spec.splits]
        # Each seed's mean over the splits, for the rows that have a result on all of them.
        means = {}
        for name in (row.name for row in self.rows):
            found = [row["trials"] for split in splits for row in split["rows"] if row["name"] == name]
            if len(found) == len(splits):
                means[name] = [
                    {"mAP": fmean(search.results[trial]["metrics"]["mAP"] for trial in seed)}
                    for seed in zip(*found, strict=True)
                ]
        baseline = means.get(self.rows[0].name, [])
        overall = [
            {"name": name, **_estimates(own, [] if own is baseline else baseline)}
            for name, own in means.items()
        ]
        return {"splits": splits, "overall": overall}

    def _split_summary(self, split: SplitSpec, search: Search) -> Summary:
        choices = {row.name: self.chosen(split, row, search) for row in self.rows}
        own = {
            row.name: self.plan.trials(split, row, point)
            for row in self.rows
            if (point := choices[row.name]) is not None
        }
        baseline, rows = own.get(self.rows[0].name, []), []
        for row in self.rows:
            if trials := own.get(row.name):
                candidates = [self.plan.trials(split, row, point) for point in self._points(split, row)]
                others = [] if trials is baseline else baseline
                rows.append(
                    {
                        "name": row.name,
                        **_outcome(trials, others, search),
                        "gain": paired_gain(trials, others, self.plan) if others else None,
                        "models": [self.plan.store.uri(trial.model.file) for trial in trials],
                        "candidates": [
                            _outcome(each, others, search)
                            for each in candidates
                            if row.search and search.all_finished(each)
                        ],
                    }
                )
        best = max(rows, key=lambda row: row["scores"][self._judge]["mean"], default={})
        return {
            "name": split.name,
            "targets": [target.name for target in split.targets],
            "miss_rate": {**split.miss_rate.plain(), "of": split.classes[split.miss_rate_label]},
            "baseline": self.rows[0].name,
            "rows": rows,
            "without_result": [row.name for row in self.rows if row.name not in own],
            "recommended": best.get("name"),
        }


def _outcome(trials: Sequence[SplitTrial], baseline: Sequence[SplitTrial], search: Search) -> Summary:
    ours, theirs = ([search.results[trial.id]["metrics"] for trial in each] for each in (trials, baseline))
    return {"varied": trials[0].varied, "trials": [trial.id for trial in trials], **_estimates(ours, theirs)}


def _estimates(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]]) -> Summary:
    """Each metric over the seeds, and its difference from the baseline's with the same seed."""
    return {
        "scores": {name: over_seeds([each[name] for each in ours])._asdict() for name in ours[0]},
        "differences": {
            name: over_seeds([a[name] - b[name] for a, b in zip(ours, theirs, strict=True)])._asdict()
            for name in ours[0]
            if theirs and name in theirs[0]
        },
    }
