"""A slide scanner's photographs of the label and of the whole glass. A label can show a patient's name."""

import re
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPageSeries

from icvit.packing.readers.ome import OmeImage

PHOTOGRAPHS = "label, overview and thumbnail pictures"
IDENTIFYING = r"label|macro|barcode"
WORDS = (
    rf"(?:slide[ _-]?)?(?:{IDENTIFYING}|overview|thumbnail|preview)(?:[ _-]mask)?(?:[ _-]?(?:image|img|photo|picture))?"
)
QPI_TYPE = re.compile(r"<ImageType>(\w+)</ImageType>")
NDPI_LENS = 65421  # negative for the macro and the map
MACRO_LENS = 1.5  # at most


def is_named_as_photograph(name: str, colour: bool, images: int) -> bool:
    """`colour` says that it has three planes of 8 bits. A grey image alone in its file may be a label raster."""
    ending = re.search(rf"(?<![a-z])({WORDS})[\W\d_]*$", name, re.IGNORECASE)
    if not ending or images == 1:
        return bool(ending and colour and re.search(IDENTIFYING, ending[1], re.IGNORECASE))
    return colour or ending.start() == 0 or bool(re.search(r"(?i)image|photo", ending[1]))


def is_described_as_photograph(image: OmeImage, images: int) -> bool:
    colour = image.dtype == "uint8" and image.sizes["C"] * image.sizes["S"] in (3, 4)
    return is_named_as_photograph(image.name, colour, images)


def specimens(file: TiffFile, found: list[TiffPageSeries]) -> list[TiffPageSeries]:
    if len(found) == 1 and not _is_colour(found[0]):  # as in most files
        return found
    kept = [series for series in found if not _says_so(series, len(found))]
    if file.is_scn:
        macros = _leica_macros(file)
        return [series for series in kept if series.keyframe.index not in macros]
    if len(kept) > 1 and kept[0].kind != "ome" and (file.is_svs or file.is_ndpi or file.is_bif or file.is_philips):
        return kept[:1]  # these hold one scan
    if len(kept) < 2:
        return kept
    scan = max(kept, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    return [series for series in kept if not (series in (*found[:2], *found[-3:]) and _looks_so(series, scan))]


def _says_so(series: TiffPageSeries, images: int) -> bool:
    page = series.keyframe
    if kind := QPI_TYPE.search(page.description):
        return kind[1] != "FullResolution"
    if (page.tags.valueof(NDPI_LENS) or 0) < 0:
        return True
    described = re.search(rf"(?im)^({WORDS})( \d+x\d+.*| ?-.*)?\s*$", page.description[:1000])
    names = (series.name, described[1] if described else "", str(page.tags.valueof("PageName", "")))
    return any(is_named_as_photograph(name, _is_colour(series), images) for name in names if name)


def _looks_so(series: TiffPageSeries, scan: TiffPageSeries) -> bool:
    """Converters can lose the names. What is left is a small colour picture, stored more simply than the scan."""
    page, main = series.keyframe, scan.keyframe
    share = page.imagelength * page.imagewidth / (main.imagelength * main.imagewidth)
    simpler = (main.is_tiled and not page.is_tiled and share < 1) or (scan.is_pyramidal and share < 1 / 16)
    return simpler and _is_colour(series) and not series.is_pyramidal


def _is_colour(series: TiffPageSeries) -> bool:
    return series.dtype == "uint8" and series.size / series.keyframe.imagelength / series.keyframe.imagewidth in (3, 4)


def _leica_macros(file: TiffFile) -> set[int]:
    """Their pages. Leica names all images alike, but a macro has a weak lens and a view of the whole glass."""
    pages: set[int] = set()
    for glass in ElementTree.fromstring(file.pages.first.description).findall("{*}collection"):
        images = glass.findall("{*}image")
        for image in images:
            sizes = [(holder.get("sizeX"), holder.get("sizeY")) for holder in (glass, *image.findall("{*}view"))]
            whole = len(images) > 1 and sizes[1:] == sizes[:1]
            if whole or float(image.findtext(".//{*}objective") or "inf") <= MACRO_LENS:
                pages |= {int(level.attrib["ifd"]) for level in image.findall("{*}pixels/{*}dimension")}
    return pages
