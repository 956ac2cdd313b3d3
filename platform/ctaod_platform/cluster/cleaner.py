"""Ray Train leaves a detached actor to free a dead controller's resources. It ends once it has done so.

Ray tells it to start watching in a second call. If the job dies before that arrives, it would stay for ever.
"""

from typing import Any

from ray.train.v2._internal.callbacks import placement_group_callback
from ray.train.v2._internal.execution.controller.placement_group_cleaner import PlacementGroupCleaner


class WatchfulCleaner(PlacementGroupCleaner):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.start_monitoring()


class _Launcher(placement_group_callback.PlacementGroupCleanerCallback):
    def after_controller_start(self, train_run_context: Any) -> None:
        # This runs in the controller's own process.
        placement_group_callback.PlacementGroupCleaner = WatchfulCleaner  # type: ignore[assignment, misc]
        super().after_controller_start(train_run_context)


def with_watchful_cleaner(callbacks: list[Any]) -> list[Any]:
    stock = placement_group_callback.PlacementGroupCleanerCallback
    return [_Launcher() if isinstance(each, stock) else each for each in callbacks]
