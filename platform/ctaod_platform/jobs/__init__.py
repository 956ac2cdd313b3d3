"""One file per job. `jobs/X.py` in a checkout and `ctaod run X` both come here."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from ctaod_core.registry import Registry

if TYPE_CHECKING:
    from ctaod_core.runtime import DeviceName
    from ctaod_platform.cluster.connection import Cluster
    from ctaod_platform.specs import JobSpec
    from ctaod_platform.store import Store
    from ctaod_platform.study import Study, Summary


class Job(ABC):
    spec_type: ClassVar[type["JobSpec"]]

    @abstractmethod
    def default_config(self) -> dict[str, Any]:
        """What runs without `--config`."""

    @abstractmethod
    def run(self, spec: Any, store: "Store", cluster: "Cluster", *, dry: bool) -> tuple["Summary", str]:
        """The result, as JSON and as text."""


class StudyJob(Job):
    """A job that is one study."""

    @abstractmethod
    def plan(self, spec: Any, store: "Store", device: "DeviceName") -> "Study": ...

    def run(self, spec: Any, store: "Store", cluster: "Cluster", *, dry: bool) -> tuple["Summary", str]:
        from ctaod_platform.running import run_studies
        from ctaod_platform.study import describe_study

        study = self.plan(spec, store, cluster.device)
        if dry:
            return describe_study(study, cluster)
        ((summary, view),) = run_studies([study], cluster)
        return summary, view.markdown()


JOBS: Registry[type[Job]] = Registry("job", __name__)
