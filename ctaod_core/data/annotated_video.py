"""A stream's images with their detections drawn on, as an MP4 file."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ctaod_core.data.contact_sheet import COLOURS, draw_caption
from ctaod_core.data.containers import Video, is_video
from ctaod_core.data.files import reading
from ctaod_core.data.streams import Segment
from ctaod_core.metrics.predictions import Predictions

_RATE_OF_STILLS = Fraction(5)
_LONGEST_SIDE = 3840  # players refuse much more


def write_annotated(path: Path, segment: Segment, predictions: Predictions, least_score: float) -> None:
    """At a video's own average rate, without sound. Other sizes are fitted into the first image's."""
    import av

    first = segment.dataset.value("path", 0)
    rate = Video(first).rate() if is_video(first) else None
    size = np.array(segment.dataset.size(0))
    # H.264 halves the colours' resolution, so sides are even.
    height, width = (2 * np.ceil(size * min(_LONGEST_SIDE / size.max(), 1) / 2)).astype(int).tolist()
    with reading(path), path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate or _RATE_OF_STILLS, {"preset": "veryfast", "crf": "20"})
        stream.cctx.width, stream.cctx.height = width, height
        for frame in _drawn(segment, predictions.select(predictions.score >= least_score), (width, height)):
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _drawn(segment: Segment, found: Predictions, canvas: tuple[int, int]) -> Iterator[Image.Image]:
    dataset, font = segment.dataset, ImageFont.load_default(max(min(canvas) // 45, 11))
    starts = np.searchsorted(found.image, np.arange(len(dataset) + 1))
    for row, encoded in enumerate(segment.encoded_images()):
        image = dataset.image(row, encoded)
        frame, scale = ImageOps.pad(image, canvas, centering=(0, 0)), min(np.divide(canvas, image.size))
        draw = ImageDraw.Draw(frame)
        for box in reversed(range(starts[row], starts[row + 1])):  # the best on top
            left, top, right, bottom = (found.xyxy[box] * scale).tolist()
            colour = COLOURS[(label := found.label[box]) % len(COLOURS)]
            draw.rectangle((left, top, right, bottom), outline=colour, width=max(min(canvas) // 300, 1))
            draw_caption(frame, f"{dataset.classes[label]} {found.score[box]:.2f}", left, top, colour, font)
        yield frame
