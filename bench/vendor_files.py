"""Files that the vendors' libraries accept, with the least metadata that they ask for. The tests use them too."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np

CZI_TYPES = {("uint8", 2): 0, ("uint16", 2): 1, ("float32", 2): 2, ("uint8", 3): 3}  # by type and number of axes


def _czi_encoded(pixels, compression):
    stored = np.ascontiguousarray(pixels[..., ::-1] if pixels.ndim == 3 else pixels)
    if compression == 6:
        return b"\3\1\1" + imagecodecs.zstd_encode(stored.view("u1").reshape(-1, 2).T.tobytes())
    if compression == 4:
        return imagecodecs.jpegxr_encode(pixels, level=1.0)
    return {0: bytes, 2: imagecodecs.lzw_encode, 5: imagecodecs.zstd_encode}[compression](stored.tobytes())


def write_czi(path, blocks, names, compression=0, attachments=()):
    """`blocks` holds pixels with their starts, such as {"S": 0, "C": 1, "Y": 40}. `zoom` marks a smaller level."""
    content, entries = bytearray(32 + 512), b""

    def add(kind, body):
        position = len(content)
        content.extend(struct.pack("<16sqq", kind, len(body), len(body)) + body)
        return position

    for pixels, starts in blocks:
        stored, zoom = {"Y": pixels.shape[0], "X": pixels.shape[1]}, starts.get("zoom", 1)
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", CZI_TYPES[pixels.dtype.name, pixels.ndim], len(content), 0, compression, 0, 7
        )
        for axis in "XYCZTSM":
            size = stored.get(axis, 1)
            entry += struct.pack(
                "<4siifi", axis.encode(), starts.get(axis, 0), size * (zoom if axis in stored else 1), 0, size
            )
        data = _czi_encoded(pixels, compression)
        add(b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entry.ljust(240, b"\0") + data)
        entries += entry
    channels = "".join(f'<Channel Name="{name}"/>' for name in names)
    scaling = "".join(
        f'<Distance Id="{axis}"><Value>{size}</Value></Distance>' for axis, size in (("X", 25e-8), ("Y", 5e-7))
    )
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels></Dimensions></Image>"
        f"</Information><Scaling><Items>{scaling}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata, listed = add(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml), b""
    for name, data in attachments:
        entry = struct.pack("<2s10xqi16x8s80s", b"A1", len(content), 0, b"CZI", name.encode())
        add(b"ZISRAWATTACH", struct.pack("<i12x", len(data)) + entry + bytes(112) + data)
        listed += entry
    attached = add(b"ZISRAWATTDIR", struct.pack("<i252x", len(attachments)) + listed) if attachments else 0
    directory = add(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(blocks)) + entries)
    header = struct.pack("<16sqqii40xiqqiq", b"ZISRAWFILE", 512, 512, 1, 0, 0, directory, metadata, 0, attached)
    content[: len(header)] = header
    Path(path).write_bytes(content)


def _nd2_value(name, value):
    """Nikon's tagged values."""
    kind = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        items = b"".join(_nd2_value(*item) for item in value.items())
        return head + struct.pack("<IQ", len(value), len(head) + 12 + len(items)) + items + bytes(8 * len(value))
    return head + (
        f"{value}\0".encode("utf-16-le") if kind == 8 else struct.pack({1: "?", 3: "<I", 6: "<d"}[kind], value)
    )


def write_nd2(path, pixels, names, taken=None, compressed=False):
    """(T, P, Z, C, H, W), of which only the first `taken` frames are written. One name for three planes is colour."""
    frames, positions, slices, count, height, width = pixels.shape
    loops = {"eType": 4, "uLoopPars": {"uiCount": slices, "dZStep": 1.0}}
    points = {f"p{number}": {"dPosX": 100.0 * number} for number in range(positions)}
    times = {"uiCount": frames, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 0.0}
    for kind, about in ((2, {"Points": points}), (1, times)):
        loops = {"eType": kind, "uLoopPars": about, "ppNextLevelEx": {"next": loops}}
    plane = {"uiCompCount": count // len(names), "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{c}": plane | {"sDescription": name} for c, name in enumerate(names)}
    attributes = {
        "uiWidth": width,
        "uiHeight": height,
        "uiComp": count,
        "uiWidthBytes": width * count * pixels.itemsize,
    }
    attributes |= dict.fromkeys(("uiBpcInMemory", "uiBpcSignificant"), 8 * pixels.itemsize)
    attributes |= {"uiSequenceCount": frames * positions * slices, "eCompression": 0 if compressed else 2}
    picture = {
        "bCalibrated": True,
        "dCalibration": 0.325,
        "sPicturePlanes": {"uiCount": len(names), "sPlaneNew": planes},
    }
    chunks = {
        "ImageAttributesLV!": _nd2_value("SLxImageAttributes", attributes),
        "ImageMetadataLV!": _nd2_value("SLxExperiment", loops),
        "ImageMetadataSeqLV|0!": _nd2_value("SLxPictureMetadata", picture),
    }
    for number, frame in enumerate(pixels.reshape(-1, count, height, width)[:taken]):
        data = frame.transpose(1, 2, 0).tobytes()
        chunks[f"ImageDataSeq|{number}!"] = bytes(8) + (zlib.compress(data, 1) if compressed else data)
    with Path(path).open("wb") as file:

        def add(name, data, room=4072):
            position = file.tell()
            file.write(struct.pack("<IIQ", 0x0ABECEDA, room, len(data)) + name.encode().ljust(room, b"\0") + data)
            return position

        add("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
        index = b"".join(
            name.encode() + struct.pack("<QQ", add(name, data), len(data)) for name, data in chunks.items()
        )
        end = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
        add("ND2 FILEMAP SIGNATURE NAME 0001!", index + end)


def write_lif(path, series, names):
    """`series` holds arrays with their axes among M, T, Z, C, Y and X, and the number of bytes that were recorded."""
    elements, blocks = "", []
    for number, (pixels, axes, size) in enumerate(series):
        data, strides = pixels.tobytes()[:size], dict(zip(axes, np.ascontiguousarray(pixels).strides, strict=True))
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{3 - c if axes[-1] == "C" else 0}" '
            'NameOfMeasuredQuantity="" '
            f'Resolution="{8 * pixels.itemsize}" Min="0" Max="1" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
            f'BytesInc="{c * strides["C"]}"><ChannelProperty><Key>DyeName</Key><Value>Leica/{name}</Value>'
            "</ChannelProperty></ChannelDescription>"
            for c, name in enumerate(names)
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{" XYZT     M".index(axis)}" NumberOfElements="{count}" Origin="0" '
            f'Length="{(count - 1) * 2e-7}" Unit="m" BytesInc="{strides[axis]}" BitInc="0"/>'
            for axis, count in zip(axes, pixels.shape, strict=True)
            if axis != "C"
        )
        elements += (
            f'<Element Name="Series{number}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{len(data)}" MemoryBlockID="MemBlock_{number}"/></Element>'
        )
        name = f"MemBlock_{number}"
        header = struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, len(data), 0x2A, len(name))
        blocks += [header, name.encode("utf-16-le"), data]
    xml = (
        f'<LMSDataContainerHeader Version="2"><Element Name="project"><Children>{elements}</Children></Element>'
        "</LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
    Path(path).write_bytes(b"".join([header, xml.encode("utf-16-le"), *blocks]))


def write_mcd(path, acquisitions, labels):
    """`acquisitions` holds (C, H, W) arrays, each with the number of its pixels that were ablated."""

    def element(tag, **fields):
        return f"<{tag}>{''.join(f'<{key}>{value}</{key}>' for key, value in fields.items())}</{tag}>"

    content = bytearray(b"\0\1\0\0\0CytofShared".ljust(64))
    xml = element("Slide", ID=0) + element("Panorama", ID=1, SlideID=0, Type="Instrument")
    for number, (pixels, ablated) in enumerate(acquisitions, 1):
        y, x = np.indices(pixels.shape[1:])
        start = len(content)
        content += np.stack([x, y, 0 * x, *pixels], axis=-1, dtype="<f4").reshape(x.size, -1)[:ablated].tobytes()
        about = {"DataStartOffset": start, "DataEndOffset": len(content), "MaxY": len(x), "MaxX": x.shape[1]}
        about |= {"AblationDistanceBetweenShotsX": 1, "AblationDistanceBetweenShotsY": 1, "ValueBytes": 4}
        xml += element("AcquisitionROI", ID=number, PanoramaID=1)
        xml += element("Acquisition", ID=number, AcquisitionROIID=number, **about)
        channels = [(axis, axis) for axis in "XYZ"] + [(f"Nd({142 + c})", label) for c, label in enumerate(labels)]
        for order, (name, label) in enumerate(channels):
            xml += element(
                "AcquisitionChannel", AcquisitionID=number, OrderNumber=order, ChannelName=name, ChannelLabel=label
            )
    Path(path).write_bytes(content + f"<MCDSchema>{xml}</MCDSchema>".encode("utf-16-le"))
