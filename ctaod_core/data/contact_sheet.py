"""A grid of a dataset's images with their boxes."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from ctaod_core.data.dataset import Dataset

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_WIDTH, _COLUMNS, _CAPTION, _GAP = 480, 3, 20, 6
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#56B4E9", "#E69F00", "#009E73", "#F0E442", "#CC79A7", "#D55E00", "#0072B2")
_IGNORED = "#BBBBBB"


def contact_sheet(samples: Sequence[tuple[Dataset, int]]) -> Image.Image:
    """Ignored boxes are grey and crossed out."""
    font = ImageFont.load_default(12)
    colours: dict[str, str] = {}
    tiles = [_tile(dataset, row, colours, font) for dataset, row in samples]
    lines = [tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)]
    heights = [max(tile.height for tile in line) + _GAP for line in lines]
    sheet = Image.new("RGB", (len(lines[0]) * (_WIDTH + _GAP) + _GAP, sum(heights) + _GAP), "white")
    for number, line in enumerate(lines):
        for column, tile in enumerate(line):
            sheet.paste(tile, (_GAP + column * (_WIDTH + _GAP), _GAP + sum(heights[:number])))
    return sheet


def draw_caption(image: Image.Image, text: str, left: float, top: float, colour: str, font: Font) -> None:
    """Above a box's corner, and inside the image."""
    draw, (_, _, width, height) = ImageDraw.Draw(image), font.getbbox(text)
    corner = min(max(left, 0), image.width - width), max(top - height, 0)
    draw.rectangle(draw.textbbox(corner, text, font), colour)
    draw.text(corner, text, "black", font)


def _tile(dataset: Dataset, row: int, colours: dict[str, str], font: Font) -> Image.Image:
    image = dataset.image(row)
    scale = min(_WIDTH / image.width, 0.8 * _WIDTH / image.height)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    draw, objects = ImageDraw.Draw(image), dataset.objects_of(row)
    named = set()
    for xyxy, label, ignore in zip(objects.xyxy * scale, objects.label, objects.ignore, strict=True):
        (left, top, right, bottom), name = xyxy.clip(-_WIDTH, 2 * _WIDTH).tolist(), dataset.classes[label]
        colour = _IGNORED if ignore else colours.setdefault(name, COLOURS[len(colours) % len(COLOURS)])
        draw.rectangle((left, top, right, bottom), outline=colour, width=1 if ignore else 2)
        if ignore:
            draw.line((left, top, right, bottom), colour)
        elif name not in named:  # once a class, or names would hide a crowd
            named.add(name)
            draw_caption(image, name, left, top, colour, font)
    tile = Image.new("RGB", (_WIDTH, image.height + _CAPTION), "white")
    tile.paste(image)
    ImageDraw.Draw(tile).text((0, image.height + 3), dataset.value("id", row)[-70:], "black", font)
    return tile
