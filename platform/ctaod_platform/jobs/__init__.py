"""One file per job. `jobs/X.py` in a checkout and `ctaod run X` both come here."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from ctaod_core.registry import Registry

if TYPE_CHECKING:
    from ctaod_core.runtime import DeviceName
    from ctaod_platform.store import Store
    from ctaod_platform.study import Study
    from ctaod_platform.study_specs import StudySpec


class Job(ABC):
    spec_type: ClassVar[type["StudySpec"]]

    @abstractmethod
    def default_config(self) -> dict[str, Any]:
        """What runs without `--config`."""

    @abstractmethod
    def plan(self, spec: Any, store: "Store", device: "DeviceName") -> "Study": ...


JOBS: Registry[type[Job]] = Registry("job", __name__)
