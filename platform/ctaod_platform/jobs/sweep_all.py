"""The three sweeps at once on one cluster; then, if asked, adapting the models that RAPT's sweep chose."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from pydantic import model_validator

from ctaod_core.settings import Settings
from ctaod_dashboards.overview import render_overview
from ctaod_dashboards.page import render_page
from ctaod_platform.chaining import Chain, ChainSpec
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note
from ctaod_platform.jobs import JOBS, Job
from ctaod_platform.jobs.sweep_adaptor import SweepAdaptor, SweepAdaptorSpec
from ctaod_platform.jobs.sweep_rapt import SweepRapt, SweepRaptSpec, rapt_comparison
from ctaod_platform.jobs.sweep_skip import SweepSkip, SweepSkipSpec
from ctaod_platform.records import study_file
from ctaod_platform.running import run_studies
from ctaod_platform.spaces import grid
from ctaod_platform.specs import JobSpec
from ctaod_platform.stages import stage_key
from ctaod_platform.store import Store
from ctaod_platform.study import Summary, describe_study
from ctaod_platform.summaries import note_start


class Sweeps(Settings):
    skip: SweepSkipSpec | None = None
    adaptor: SweepAdaptorSpec | None = None
    rapt: SweepRaptSpec | None = None


class SweepAllSpec(JobSpec):
    sweeps: Sweeps
    chain: ChainSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_cluster(cls, values: Any) -> Any:
        """This config's resources hold for every sweep, and so does its `data_root` if it has one."""
        if not (isinstance(values, Mapping) and isinstance(values.get("sweeps"), Mapping)):
            return values
        shared = {"resources": values.get("resources", {})} | {
            key: values[key] for key in ["data_root"] if key in values
        }
        sweeps = {
            kind: {"name": f"{values.get('name')}-{kind}", **own, **shared}
            if isinstance(own, Mapping)
            else own
            for kind, own in values["sweeps"].items()
        }
        return {**values, "sweeps": sweeps}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self._specs():
            raise ValueError("sweeps: name at least one of skip, adaptor and rapt")
        if self.chain and not self.sweeps.rapt:
            raise ValueError("`chain` adapts the models of `sweeps.rapt`, which is missing")
        return self

    def training_batches(self) -> set[int]:
        return {size for spec in self._specs() for size in spec.training_batches()}

    def _specs(self) -> list[JobSpec]:
        return [spec for _, spec in self.sweeps if spec]


@JOBS.register("sweep_all")
class SweepAll(Job):
    spec_type = SweepAllSpec

    def default_config(self) -> dict[str, Any]:
        jobs: dict[str, Job] = {"skip": SweepSkip(), "adaptor": SweepAdaptor(), "rapt": SweepRapt()}
        return {
            "name": "sweep-all-synthetic",
            "sweeps": {kind: job.default_config() for kind, job in jobs.items()},
            "chain": {"streams": [{"name": "weather", "domains": "synthetic-discrete"}]},
        }

    def run(self, spec: SweepAllSpec, store: Store, cluster: Cluster, *, dry: bool) -> tuple[Summary, str]:
        skip, adaptor, rapt = spec.sweeps.skip, spec.sweeps.adaptor, spec.sweeps.rapt
        studies = [SweepSkip().plan(skip, store, cluster.device)] if skip else []
        studies += [SweepAdaptor().plan(adaptor, store, cluster.device)] if adaptor else []
        chain_with = chain = None
        if rapt:
            comparison = rapt_comparison(rapt, store, cluster.device)
            studies.append(trained := comparison.study())
            if spec.chain:
                # Planned now with any point, so that bad input fails before the sweeps and not after them.
                chain_with = partial(Chain, spec.chain, f"{spec.name[:70]}-chain", comparison)
                chain = chain_with(lambda split, row: next(grid(row.search)))
        if dry:
            planned = [*studies, chain.study] if chain and chain.study else studies
            summaries, texts = zip(*(describe_study(study, cluster) for study in planned), strict=True)
            return _joined(spec, list(summaries)), "\n".join(texts)

        key = stage_key("study", "sweep_all", spec.name, parts := [study.id for study in studies])
        record = {"id": key, "parts": parts, "chain": [], "trials": []}
        store.write_json(study_file(key, "summary.json"), record)
        # After its parts, so that it is the latest study, which `ctaod report` shows.
        started = partial(note_start, store, key, spec.name, "sweep_all")
        results, gains = run_studies(studies, cluster, started), []
        if chain_with:
            chain = chain_with(partial(comparison.chosen, search=trained.search))
            if chain.study:
                results += run_studies([chain.study], cluster, started)
                gains = list(chain.gains(results[-1][0]))
        summaries, views = zip(*results, strict=True)
        store.write(report := study_file(key, "report.html"), render_page(spec.name, views, gains).encode())
        store.write_json(
            study_file(key, "summary.json"),
            record | {"parts": [own["id"] for own in summaries], "chain": gains},
        )
        note(f"Overview: {store.uri(report)}\n")
        summary = _joined(spec, list(summaries)) | {"chain": gains, "report": store.uri(report)}
        return summary, render_overview(spec.name, views, gains)


def _joined(spec: SweepAllSpec, summaries: list[Summary]) -> Summary:
    return {
        "name": spec.name,
        "job": "sweep_all",
        "synthetic": any(each["synthetic"] for each in summaries),
        "report": None,
        "trials": list({trial["id"]: trial for each in summaries for trial in each["trials"]}.values()),
        "studies": [{**each, "trials": [trial["id"] for trial in each["trials"]]} for each in summaries],
    }
