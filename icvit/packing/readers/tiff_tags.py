"""What the dialects of TIFF say about channels, pixel size and the meaning of values."""

import json
import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries, read_ndtiff_index

from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers import geotiff
from icvit.packing.readers.base import Coding, palette_name

MICRO_MANAGER, QPI = 51123, "PerkinElmer-QPI-ImageDescription"
CODED_COLOURS = {PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.SEPARATED: "CMYK", 8: "CIELAB", 9: "ICCLAB"}
DECODED_TO_RGB = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
CENTIMETRE, PRINTED_PER_CM = 3, 500  # a resolution unit, and the most pixels that a printer puts in it


def channel_names(file: TiffFile, series: TiffPageSeries) -> tuple[str, ...]:
    page = series.keyframe
    if series.kind == "imagej" and "C" in series.axes:
        labels = (file.imagej_metadata or {}).get("Labels", [])[: series.sizes["channel"]]
        # ImageJ also labels planes with their position or the file they came from, which names no channel.
        return () if any(re.search(r"[czt]:\d|\.\w{3,4}$|\n", label) for label in labels) else tuple(labels)
    if series.kind == "lsm":
        return tuple((file.lsm_metadata or {}).get("ChannelColors", {}).get("ColorNames", ()))
    if series.kind == "ndtiff":
        index = read_ndtiff_index(f"{file.filehandle.dirname}/NDTiff.index")
        return tuple(dict.fromkeys(name for axes, *_ in index if isinstance(name := axes.get("channel"), str)))
    if series.kind == "scn":
        return tuple(channel.get("name", "") for channel in _leica_image(file, page).findall(".//{*}channel"))
    if names := geotiff.band_names(page):
        return names
    if marker(page) or (len(series) > 1 and page.tags.valueof("PageName")):  # a lone page's is an editor's layer
        pages = (each.aspage() for each in series if each)
        return tuple(marker(each) or str(each.tags.valueof("PageName", "")) for each in pages)
    return (str(plane_metadata(page).get("Channel", "")),)


def marker(page: TiffPage) -> str:
    """Where a page says that it is one channel of a multiplexed scan, as in QPTIFF and MIBItiff."""
    if QPI in page.description:
        about = ElementTree.fromstring(re.sub(r"^\s*<\?xml.*?\?>", "", page.description))
        return (about.findtext("Biomarker/Name") or about.findtext("Biomarker") or "").strip() or about.findtext(
            "Name", ""
        )
    return str(json.loads(page.description)["channel.target"]) if '"channel.target"' in page.description else ""


def plane_metadata(page: TiffPage) -> dict[str, Any]:
    """Micro-Manager's, which is among ImageJ's where each plane has a file of its own."""
    found = page.tags.valueof(MICRO_MANAGER)
    if found is None and page.is_imagej:
        with suppress(ValueError):
            found = json.loads((page.parent.imagej_metadata or {}).get("Info", ""))
    return found if isinstance(found, dict) else {}


def placement(file: TiffFile, series: TiffPageSeries) -> Placement:
    page = series.keyframe
    if on_the_ground := geotiff.placement(page):
        return on_the_ground
    if series.kind == "lsm":
        about = file.lsm_metadata or {}
        return Placement.of_lengths(about.get("VoxelSizeY"), about.get("VoxelSizeX"), "m")
    if size := re.search(r'\|MPP = ([\d.]+)|"spatial-calibration-x" type="float" value="([\d.]+)', page.description):
        calibrated = size[1] or '"spatial-calibration-state" type="bool" value="on"' in page.description
        return Placement.of_lengths(None, size[1] or size[2]) if calibrated else UNSTATED
    if series.kind == "scn":
        image = _leica_image(file, page)
        views = [(view.get("sizeY", 0), view.get("sizeX", 0)) for view in image.findall("{*}view")] or [(0, 0)]
        return Placement.of_lengths(float(views[0][0]) / page.imagelength, float(views[0][1]) / page.imagewidth, "nm")
    unit = (file.imagej_metadata or {}).get("unit") if series.kind == "imagej" else None
    unit = unit or ("cm" if page.resolutionunit == CENTIMETRE and page.resolution[0] > PRINTED_PER_CM else None)
    if unit and all(resolution := page.resolution):
        return Placement.of_lengths(1 / resolution[1], 1 / resolution[0], unit)
    return Placement.of_lengths(None, plane_metadata(page).get("PixelSizeUm"))


def coding(file: TiffFile, page: TiffPage) -> Coding:
    colours = CODED_COLOURS.get(page.photometric, "")
    if colours == "YCbCr" and page.compression in DECODED_TO_RGB and page.shaped[0] == 1:
        colours = ""
    # To ImageJ, a palette and an inverted scale only change the display. Masks of one bit are white-is-zero by habit.
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and not file.is_imagej:
        colours = palette_name(page.colormap.T, 2**page.bitspersample)
    inverted = page.tags.valueof("PhotometricInterpretation") == 0 and page.bitspersample > 1 and not file.is_imagej
    declared = [sample != EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples]
    scales = geotiff.scales(page) or _calibration(file)
    colours = colours or ("" if scales else geotiff.loose_scaling(page))
    return Coding(scales, page.bitspersample if inverted else 0, colours, declared[-1:] == [True])


def _calibration(file: TiffFile) -> tuple[tuple[float, float], ...]:
    """ImageJ's straight line, which is also how it stores signed 16-bit values."""
    about = file.imagej_metadata or {}
    return ((float(about.get("c1", 1)), float(about.get("c0", 0))),) if about.get("cf") == 0 else ()


def _leica_image(file: TiffFile, page: TiffPage) -> ElementTree.Element:
    images = ElementTree.fromstring(file.pages.first.description).findall("{*}collection/{*}image")
    return next(image for image in images if image.findall(f"{{*}}pixels/{{*}}dimension[@ifd='{page.index}']"))
