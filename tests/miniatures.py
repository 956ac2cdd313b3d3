"""Tiny datasets in each format's native layout, written from the format's description."""

import io
import json
import struct
import zipfile
from typing import NamedTuple

import h5py
import numpy as np
import scipy.io
from PIL import Image

from support import scenes


class Frame(NamedTuple):
    image: Image.Image
    boxes: list  # (label, x1, y1, x2, y2): car or person, in whole pixels, 0-based and exclusive

    def only(self, label):
        return [box[1:] for box in self.boxes if box[0] == label]


def frames(count, **settings):
    dataset, found = scenes(count, **settings), []
    for row in range(count):
        own = dataset.objects_of(row).select(~dataset.objects_of(row).ignore)
        corners = np.hstack([np.floor(own.xyxy[:, :2]), np.ceil(own.xyxy[:, 2:])]).astype(int).tolist()
        boxes = [(dataset.classes[label], *box) for label, box in zip(own.label, corners, strict=True)]
        found.append(Frame(dataset.image(row), boxes))
    return found


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def encoded(image, kind="JPEG"):
    image.save(buffer := io.BytesIO(), kind, quality=95)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content = encoded(content, "PNG" if path.suffix == ".png" else "JPEG")
    elif isinstance(content, dict | list):
        content = json.dumps(content, indent=1)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _coco_document(named, ids):
    annotations = [
        {"image_id": number, "category_id": ids[label], "bbox": xywh(box), "iscrowd": 0}
        for number, frame in enumerate(named.values(), start=1)
        for label, *box in frame.boxes
    ]
    return {
        "images": [
            {"id": number, "file_name": name, "width": frame.image.width, "height": frame.image.height}
            for number, (name, frame) in enumerate(named.items(), start=1)
        ],
        "annotations": [{"id": number, **each} for number, each in enumerate(annotations, start=1)],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }


def coco(root, frames, split="val", ids=None):
    named = {f"{number:012d}.jpg": frame for number, frame in enumerate(frames, start=1)}
    for name, frame in named.items():
        put(root / f"{split}2017" / name, frame.image)
    put(
        root / f"annotations/instances_{split}2017.json",
        _coco_document(named, ids or {"person": 1, "car": 3}),
    )
    put(root / f"annotations/captions_{split}2017.json", {"images": [], "annotations": []})


def acdc(root, frames, split="val", conditions=("fog", "night", "rain", "snow")):
    named = {}
    for number, frame in enumerate(frames):
        condition = conditions[number % len(conditions)]
        named[f"{condition}/{split}/GP01/GP01_frame_{number:06d}_rgb_anon.png"] = frame
    for name, frame in named.items():
        put(root / "rgb_anon" / name, frame.image)
    ids, folder = {"person": 24, "car": 26}, root / "gt_detection"
    put(folder / f"instancesonly_{split}_gt_detection.json", _coco_document(named, ids))
    for condition in conditions:
        own = {name: frame for name, frame in named.items() if name.startswith(condition)}
        path = folder / condition / f"instancesonly_{condition}_{split}_gt_detection.json"
        put(path, _coco_document(own, ids))


def _scalabel_labels(frame, person):
    return [
        {
            "id": str(number),
            "category": person if label == "person" else label,
            "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1},
        }
        for number, (label, x1, y1, x2, y2) in enumerate(frame.boxes)
    ]


def bdd100k(root, frames, split="val", release="det_20"):
    entries, lane = [], {"category": "lane", "poly2d": [[1, 2], [3, 4]]}
    for number, frame in enumerate(frames):
        name, attributes = f"b1c{number:05d}-6f7d68ca", {"weather": "clear", "timeofday": "night"}
        put(root / f"images/100k/{split}/{name}.jpg", frame.image)
        labels = (
            _scalabel_labels(frame, "pedestrian")
            if release == "det_20"
            else [*_scalabel_labels(frame, "person"), lane]
        )
        if release == "first":
            document = {"name": name, "frames": [{"objects": labels}], "attributes": attributes}
            put(root / f"labels/100k/{split}/{name}.json", document)
        entries.append({"name": f"{name}.jpg", "attributes": attributes, "labels": labels or None})
    if release != "first":
        name = f"det_20/det_{split}" if release == "det_20" else f"bdd100k_labels_images_{split}"
        put(root / f"labels/{name}.json", entries)


def shift(root, frames, split="val", backend="zip", subset="discrete/images", videos=None):
    """`videos` gives each sequence's attributes; the frames are shared out among them in order."""
    folder, entries, images = root / subset / split / "front", [], {}
    videos = videos or [{"weather_coarse": "clear", "timeofday_coarse": "daytime"}]
    for number, frame in enumerate(frames):
        video, index = divmod(number, len(frames) // len(videos))
        place = {"videoName": f"{video:04d}-4e72", "name": f"{10 * index:08d}_img_front.jpg"}
        labels = _scalabel_labels(frame, "pedestrian")
        entries.append({**place, "frameIndex": 10 * index, "attributes": videos[video], "labels": labels})
        images["/".join(place.values())] = encoded(frame.image)
    size = {"width": frames[0].image.width, "height": frames[0].image.height}
    put(folder / "det_2d.json", {"frames": entries, "config": {"imageSize": size}})
    put(folder.with_name("left_45") / "det_2d.json", {"frames": entries[:1]})
    if backend == "zip":
        with zipfile.ZipFile(folder / "img.zip", "w") as archive:
            for name, data in images.items():
                archive.writestr(name, data)
    elif backend == "hdf5":
        with h5py.File(folder / "img.hdf5", "w") as file:
            for name, data in images.items():
                file[name] = np.frombuffer(data, np.uint8)
    else:
        for name, data in images.items():
            put(folder / "img" / name, data)


def kitti(root, frames):
    for number, frame in enumerate(frames):
        put(root / f"training/image_2/{number:06d}.png", frame.image)
        rows = [
            [{"car": "Car", "person": "Pedestrian"}.get(label, label), "0.00", 0, -1.57, *box, *[1.5] * 7]
            for label, *box in frame.boxes
        ]
        put(root / f"training/label_2/{number:06d}.txt", lines(rows))


def cityscapes(root, frames, split="val"):
    """Each instance is one pixel at each of two corners, so that none hides another's extent."""
    for number, frame in enumerate(frames):
        name = f"{split}/ulm/ulm_{number:06d}_000019"
        put(root / f"leftImg8bit/{name}_leftImg8bit.png", frame.image)
        ids = np.full(frame.image.size[::-1], 7, np.uint16)
        for index, (label, x1, y1, x2, y2) in enumerate(frame.boxes):
            ids[[y1, y2 - 1], [x1, x2 - 1]] = {"person": 24000, "car": 26000}[label] + index
        put(root / f"gtFine/{name}_gtFine_instanceIds.png", Image.fromarray(ids))
        put(root / f"gtFine/{name}_gtFine_labelIds.png", Image.new("L", frame.image.size))


def voc(root, frames, split="val"):
    for number, frame in enumerate(frames):
        objects = "".join(
            f"<object>\n<name>{label}</name>\n<difficult>0</difficult>\n<bndbox><xmin>{x1 + 1}</xmin>"
            f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n</object>\n"
            for label, x1, y1, x2, y2 in frame.boxes
        )
        put(root / f"VOC2012/Annotations/{number:06d}.xml", f"<annotation>\n{objects}</annotation>\n")
        put(root / f"VOC2012/JPEGImages/{number:06d}.jpg", frame.image)
    put(root / f"VOC2012/ImageSets/Main/{split}.txt", lines([f"{n:06d}"] for n in range(len(frames))))


def sim10k(root, frames):
    voc(root, frames, "trainval10k")


def yolo(root, frames, split="val"):
    put(root / "data.yaml", "path: .\nnames:\n  0: car\n  1: person\n")
    for number, frame in enumerate(frames):
        put(root / f"images/{split}/frame {number}.jpg", frame.image)
        width, height = frame.image.size
        shares = [
            [int(label == "person"), (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            / np.array([1, width, height, width, height])
            for label, x1, y1, x2, y2 in frame.boxes
        ]
        if shares:
            put(root / f"labels/{split}/frame {number}.txt", lines([int(s[0]), *s[1:]] for s in shares))


def seq(path, images, gap=8):
    header = bytearray(1024)
    struct.pack_into("<I", header, 0, 0xFEED)
    struct.pack_into("<9I", header, 548, *images[0].size, 24, 8, 0, 102, len(images), 0, 0)
    jpegs = map(encoded, images)
    timestamp = b"\1" * 8 + bytes(gap - 8)
    put(path, bytes(header) + b"".join(struct.pack("<I", len(j) + 4) + j + timestamp for j in jpegs))


def caltech(root, frames, annotations="vbb", part="set06"):
    """One video, whose every 30th frame is one of `frames`."""
    black = Image.new("RGB", frames[0].image.size)
    seq(root / f"{part}/V000.seq", [image for frame in frames for image in [*[black] * 29, frame.image]], 16)
    if annotations == "text":
        for number, frame in enumerate(frames):
            rows = [["person", *xywh(box), *[0] * 7] for box in frame.only("person")]
            name = f"annotations/{part}_V000_I{30 * number + 29:05d}.txt"
            put(root / name, "% bbGt version=3\n" + lines(rows))
        return
    lists = np.empty((1, 30 * len(frames)), object)
    for number in range(lists.size):
        boxes = frames[number // 30].only("person") if number % 30 == 29 else [(1, 1, 9, 9)]
        entries = [(2, np.array(xywh(box), float), 0, 0, np.zeros(4)) for box in boxes]
        kind = [(field, object) for field in ("id", "pos", "occl", "lock", "posv")]
        lists[0, number] = np.array(entries, kind) if entries else np.zeros((0, 0))
    video = {"nFrame": lists.size, "objLists": lists, "objLbl": np.array([["people", "person"]], object)}
    scipy.io.savemat(buffer := io.BytesIO(), {"A": video}, do_compression=True)
    put(root / f"annotations/{part}/V000.vbb", buffer.getvalue())


def on_canvas(image, size, corner=(0, 0)):
    canvas = Image.new("RGB", size)
    canvas.paste(image, corner)
    return canvas


def citypersons(root, frames, split="val", city="ulm"):
    for number, frame in enumerate(frames):
        name = f"{split}/{city}/{city}_{number:06d}_000019"
        put(root / f"leftImg8bit/{name}_leftImg8bit.png", on_canvas(frame.image, (2048, 1024)))
        objects = [{"label": "pedestrian", "bbox": xywh(b), "bboxVis": xywh(b)} for b in frame.only("person")]
        put(root / f"gtBboxCityPersons/{name}_gtBboxCityPersons.json", {"objects": objects})


def ecp(root, frames, split="val", time="day"):
    for number, frame in enumerate(frames):
        children = [
            {"identity": "pedestrian", **dict(zip(("x0", "y0", "x1", "y1"), box, strict=True)), "tags": []}
            for box in frame.only("person")
        ]
        size = {"imagewidth": frame.image.width, "imageheight": frame.image.height}
        name = f"{split}/roma/roma_{number:05d}"
        put(root / f"{time}/labels/{name}.json", {"identity": "frame", **size, "children": children})
        put(root / f"{time}/img/{name}.png", frame.image)


def crowdhuman(root, frames, split="val"):
    entries, source = [], 273271 + (split == "train")
    for number, frame in enumerate(frames):
        put(root / f"Images/{source},{number}.jpg", frame.image)
        boxes = [
            {"tag": "person", "fbox": xywh(box), "vbox": xywh(box), "head_attr": {"ignore": 1}}
            for box in frame.only("person")
        ]
        entries.append([json.dumps({"ID": f"{source},{number}", "gtboxes": boxes})])
    put(root / f"annotation_{split}.odgt", lines(entries))


def wider_pedestrian(root, frames, split="val"):
    named = {f"sur{number:05d}.jpg": frame for number, frame in enumerate(frames)}
    for name, frame in named.items():
        put(root / ("val_data" if split == "val" else "sur_train") / name, frame.image)
    rows = [[name, *(v for box in frame.only("person") for v in xywh(box))] for name, frame in named.items()]
    put(root / f"Annotations/{split}_bbox.txt", lines(row for row in rows if len(row) > 1))
    put(root / f"Annotations/{split}_list.txt", lines([name] for name in named))
    put(root / f"Annotations/{split}_ignore.txt", "")


def widerperson(root, frames):
    for number, frame in enumerate(frames):
        put(root / f"Images/{number:06d}.jpg", frame.image)
        boxes = frame.only("person")
        put(root / f"Annotations/{number:06d}.jpg.txt", lines([[len(boxes)], *([1, *box] for box in boxes)]))
    put(root / "val.txt", lines([f"{number:06d}"] for number in range(len(frames))))


def video(path, images):
    import av

    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        stream = file.add_stream("mpeg4", 10, bit_rate=10**7)
        stream.cctx.width, stream.cctx.height = images[0].size
        for image in [*map(av.VideoFrame.from_image, images), None]:
            file.mux(stream.encode(image))
    return path
