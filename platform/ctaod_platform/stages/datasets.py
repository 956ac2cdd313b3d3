"""From dataset specs to checked, indexed datasets with a detector's classes."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from ctaod_core.data.class_maps import relabel
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import recording_dependencies, signature
from ctaod_core.data.indexing import dataset_key, files_key, index_dataset, scan_images
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.scenes import SceneSettings, generate_scenes
from ctaod_core.errors import InputError
from ctaod_platform.console import note, progress
from ctaod_platform.filesystems import is_uri
from ctaod_platform.mirror import for_any_node, location_of, mirrored, place_of
from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages import stage_key
from ctaod_platform.store import Store, if_stored

_NAMES_SHOWN = 8
_DEPENDENCIES = b"dependencies"  # every file and folder that the reader looked at, with its signature


class Datasets:
    """Reads each dataset once, however many streams and domains name it."""

    def __init__(self, store: Store, root: str) -> None:
        self._store = store
        self._root = place_of(root).absolute()
        self._fetched: dict[str, Path] = {}
        self.local_paths: set[str] = set()  # an image of each dataset
        self._read: dict[object, Dataset] = {}
        self._labelled: dict[object, Dataset] = {}
        self._keyed: dict[object, tuple[Dataset, str]] = {}
        self.unmatched: dict[str, list[str]] = {}  # by dataset: classes that the detector lacks

    def require(self, specs: Iterable[DatasetSpec]) -> None:
        """Name all missing datasets at once."""
        paths = dict.fromkeys(
            self.resolve(path) for spec in specs for path in (spec.path, spec.images) if path
        )
        if missing := [location_of(path) for path in paths if not path.exists()]:
            raise InputError(
                f"missing datasets: {', '.join(missing)}; in a config, relative paths start at its "
                "`data_root` setting, else at CTAOD_DATA, else at the working folder"
            )

    def selected(self, spec: DatasetSpec, default_split: str) -> Dataset:
        """The images that `spec` asks for, with their own classes."""
        origin = spec.scenes or (spec.path, spec.format, spec.split or default_split, spec.images)
        if origin not in self._read:
            self._read[origin] = (
                self._scenes(spec.scenes) if spec.scenes else self._from_disk(spec, default_split)
            )
            self._require_fetched(self._read[origin], spec)
        dataset = self._read[origin].where(spec.where) if spec.where else self._read[origin]
        rows = range(len(dataset))[spec.skip :][: spec.limit]
        if not rows:
            raise InputError(f"{dataset.name}: skip={spec.skip} leaves none of its {len(dataset)} images")
        return dataset if len(rows) == len(dataset) else dataset.take(rows)

    def labelled(self, spec: DatasetSpec, default_split: str, classes: Sequence[str]) -> Dataset:
        request = spec.model_dump_json(), default_split, tuple(classes)
        if request not in self._labelled:
            dataset, unmatched = relabel(self.selected(spec, default_split), classes, spec.class_map)
            if dataset.labelled and dataset.objects.ignore.all():
                raise InputError(
                    f"{dataset.name}: the {len(dataset)} selected images have no boxes that count"
                )
            if unmatched and self.unmatched.get(dataset.name) != unmatched:
                self.unmatched[dataset.name] = unmatched
                more = f" and {len(unmatched) - _NAMES_SHOWN} more" if len(unmatched) > _NAMES_SHOWN else ""
                names = ", ".join(unmatched[:_NAMES_SHOWN]) + more
                note(f"{dataset.name}: the detector has no class for {names}; those boxes are left out")
            self._labelled[request] = dataset
        return self._labelled[request]

    def with_objects(self, spec: DatasetSpec, classes: Sequence[str]) -> Dataset:
        """A dataset to train on or to take source statistics from."""
        dataset = self.labelled(spec, "train", classes)
        if not dataset.labelled:
            raise InputError(f"{dataset.name}: a source needs labels, and none were found here")
        return dataset

    def for_training(
        self, spec: DatasetSpec, classes: Sequence[str], split: str = "train"
    ) -> tuple[Dataset, str]:
        """Indexed, and with its key. Hundreds of recipes may share it."""
        spec = spec.model_copy(update={"split": spec.split or split})
        if (request := (spec.model_dump_json(), tuple(classes))) not in self._keyed:
            dataset = self.indexed(self.with_objects(spec, classes))
            self._keyed[request] = dataset, dataset_key(dataset)
        return self._keyed[request]

    def indexed(self, dataset: Dataset) -> Dataset:
        """Every image is opened once; after that, until a file changes, only its status is read."""
        if dataset.table["digest"].null_count == 0:
            return dataset
        name = f"indexes/{stage_key('index', files_key(dataset))}.parquet"
        if (scan := if_stored(self._store.read_table, name)) is None:
            with progress("Checking images", len(dataset), "images") as bar:
                scan = scan_images(dataset, bar.update)
            self._store.write_table(name, scan)
        dataset = for_any_node(index_dataset(dataset, scan))
        if (path := dataset.value("path", 0)) and not is_uri(path):
            self.local_paths.add(path)
        return dataset

    def resolve(self, path: str) -> Path:
        """On this machine. Under a remote root its first folder is fetched, for images beside annotations."""
        whole = self._root / place_of(path)
        if is_uri(location := location_of(whole)):
            if is_uri(location_of(self._root)) and self._root in whole.parents:
                location = location_of(self._root / whole.relative_to(self._root).parts[0])
            self._fetched[location] = self._fetched.get(location) or mirrored(location)
        return whole

    def location(self, path: str) -> str:
        """For people."""
        return location_of(self._root / place_of(path))

    def _require_fetched(self, dataset: Dataset, spec: DatasetSpec) -> None:
        """A copy of its images from an earlier run might be out of date."""
        if not spec.path or not is_uri(location := self.location(spec.path)) or spec.images:
            return
        image = Path(dataset.value("path", 0) or "")
        if not any(image.is_relative_to(place) for place in self._fetched.values()):
            raise InputError(
                f"{location}: its images lie elsewhere; name the dataset's root, or set `images`"
            )

    def _from_disk(self, spec: DatasetSpec, default_split: str) -> Dataset:
        images = self.resolve(spec.images) if spec.images else None
        path = self.resolve(str(spec.path))
        split = spec.split or default_split
        name = f"annotations/{stage_key('annotations', str(path), spec.format, split, str(images))}.parquet"
        if (table := if_stored(self._store.read_table, name)) is not None and all(
            signature(each) == known
            for each, known in json.loads(table.schema.metadata[_DEPENDENCIES]).items()
        ):
            return Dataset.from_table(table)
        with recording_dependencies() as dependencies:
            dataset = read_dataset(path, split=split, format=spec.format, images=images)
        table = dataset.to_table()
        self._store.write_table(
            name,
            table.replace_schema_metadata({**table.schema.metadata, _DEPENDENCIES: json.dumps(dependencies)}),
        )
        return dataset

    def _scenes(self, settings: SceneSettings) -> Dataset:
        name = f"scenes/{stage_key('scenes', settings.plain())}.parquet"
        if (table := if_stored(self._store.read_table, name)) is not None:
            return Dataset.from_table(table)
        with progress("Drawing synthetic scenes", settings.images, "images") as bar:
            dataset = generate_scenes(settings, bar.update)
        self._store.write_table(name, dataset.to_table(), compress=False)
        return dataset
