"""All that is shown of one study, each part made when it is first needed."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ctaod_dashboards.answers import Answer, answers_of, state_of
from ctaod_dashboards.charts.drawing import Figure
from ctaod_dashboards.charts.search import search_figures
from ctaod_dashboards.charts.splits import split_figures
from ctaod_dashboards.charts.streams import stream_figures
from ctaod_dashboards.charts.timeline import timeline_figure
from ctaod_dashboards.choice import Budget
from ctaod_dashboards.gallery import gallery_of
from ctaod_dashboards.records import Records, Summary
from ctaod_dashboards.report import render_report, sections_of
from ctaod_dashboards.tables import Section

_SPLIT_METRICS = ("mAP", "miss_rate", "fps", "peak_memory_mb")


@dataclass(frozen=True)
class StudyView:
    summary: Summary
    records: Records
    budget: Budget = field(default_factory=Budget)

    @cached_property
    def answers(self) -> list[Answer]:
        return answers_of(self.summary, self.budget, self.records)

    @property
    def state(self) -> str:
        return state_of(self.summary, self.answers, self.budget)

    @cached_property
    def sections(self) -> list[Section]:
        return sections_of(self.summary)

    @cached_property
    def figures(self) -> list[Figure]:
        """Those that this study has anything to show in."""
        summary, chosen = self.summary, self.answers[0].trials if self.answers else []
        if summary["kind"] == "splits":
            figures = [*split_figures(summary)]
        else:
            timeline = timeline_figure(summary, chosen, self.records)
            figures = [*stream_figures(summary, chosen), *search_figures(summary, chosen), timeline]
        return [figure for figure in figures if figure.variants]

    def gallery(self) -> list[dict[str, Any]]:
        return gallery_of(self.summary, self.answers, self.records)

    def markdown(self) -> str:
        return render_report(self.summary, self.answers, self.state)

    def headline(self) -> tuple[dict[str, float], dict[str, str]]:
        """The answers, as a tracking server's metrics and tags."""
        metrics, tags = {}, {}
        for answer in self.answers:
            for name in _SPLIT_METRICS if answer.subject else ("mAP", "fps", "update_share"):
                if values := [trial["metrics"][name] for trial in answer.trials if name in trial["metrics"]]:
                    metrics[f"{answer.subject or 'recommended'}/{name}"] = sum(values) / len(values)
            tags[f"recommended.{answer.subject}".rstrip(".")] = answer.setting
        return metrics, tags
