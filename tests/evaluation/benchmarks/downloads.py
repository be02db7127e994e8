"""Small copies of the benchmarks, each in the layout of its download. Every writer returns the pixels by id."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

TASKS = ["Task_one", "Task_two", "Task_three", "Task_four"]
CHAMMI = {"Allen": (3, 2, "Structure"), "HPA": (4, 3, "cell_type"), "CP": (5, 4, "Plate")}
WELLS = {"A01": "BRD-1", "A02": None, "A03": "BRD-2", "A04": "BRD-3", "A05": "BRD-unknown"}
TARGETS = {"BRD-1": "EGFR", "BRD-2": "NA", "BRD-3": "EGFR", None: None}


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def save_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def picture(rng, shape, kind):
    """Brighter with `kind`, so that classes can be told apart."""
    return (rng.integers(40, size=shape) + 50 * kind).astype(np.uint8)


def write_chammi(root):
    rng, images = np.random.default_rng(0), {}
    for name, (channels, tasks, group) in CHAMMI.items():
        rows, width = [], 22 if name == "Allen" else 16
        (root / name / "crops").mkdir(parents=True)
        for number in rng.permutation(12 + 8 * tasks):
            split = "Train" if number < 12 else TASKS[(number - 12) // 8]
            kind = number % 2 + 2 * (name != "Allen" and split == TASKS[tasks - 1])
            path = f"{name}/crops/{number}.{'ome.tiff' if name == 'Allen' else 'png'}"
            images[path] = picture(rng, (channels, 16, width), kind)
            (tifffile.imwrite if name == "Allen" else save_png)(root / path, np.hstack(list(images[path])))
            row = {"file_path": path, "channel_width": width, "Label": f"class {kind}", "train_test_split": split}
            rows.append(row | {task: task == split for task in TASKS[:tasks]} | {group: f"0{number // 2 % 2}"})
        write_csv(root / name / "enriched_meta.csv", rows)
    return images


def write_jumpcp(root, count=50):
    rng, images, rows = np.random.default_rng(0), {}, []
    (root / "BR00116991").mkdir(parents=True)
    (root / "platemap_and_metadata").mkdir()
    for number in range(count):
        well = list(WELLS)[number % 5]
        name = f"BR00116991_{well}_1_{number}"
        images[name] = picture(rng, (8, 16, 16), (0, 1, 2, 0, 3)[number % 5])
        np.save(root / "BR00116991" / f"{name}.npy", images[name])
        rows.append({"ID": name, "well_loc": well, "path": f"s3://bucket/jumpcp/BR00116991/{name}.npy"})
    pq.write_table(pa.Table.from_pylist(rows), root / "BR00116991.pq")
    tables = {
        "platemap": {"well_position": list(WELLS), "broad_sample": list(WELLS.values())},
        "metadata": {"broad_sample": list(TARGETS), "target": list(TARGETS.values())},
    }
    for part, columns in tables.items():
        pq.write_table(pa.table(columns), root / "platemap_and_metadata" / f"JUMP-Target-1_compound_{part}.tsv")
    return images


def write_so2sat(root):
    import h5py

    rng, images = np.random.default_rng(0), {}
    root.mkdir(parents=True)
    for name, count in (("training", 18), ("validation", 6), ("testing", 9)):
        classes = np.array([0, 7, 16])[np.arange(count) % 3]
        pixels = rng.normal(size=(count, 32, 32, 18)) + classes[:, None, None, None] / 4 - 2
        with h5py.File(root / f"{name}.h5", "w") as file:
            file["sen1"], file["sen2"], file["label"] = pixels[..., :8], pixels[..., 8:], np.eye(17)[classes]
        images |= {f"{name}/{row}": np.moveaxis(patch, 2, 0).astype(np.float32) for row, patch in enumerate(pixels)}
    return images


def write_hpa(root):
    rng, images, rows = np.random.default_rng(0), {}, []
    for number in range(40):
        path = f"12/12_A1_2_{number}_cell_image.png"
        images[path] = picture(rng, (4, 16, 16), number % 3)
        save_png(root / path, np.dstack(list(images[path])))
        row = {"if_plate_id": 12, "position": "A1", "sample": 2, "cell_id": float(number)}
        locations = ("Cytosol", "Nucleoli, Cytosol", "Nucleoli")[number % 3]
        rows.append(row | {"antibody": f"HPA{number // 4}", "locations": locations})
    write_csv(root / "metadata.csv", [*rows, rows[0] | {"cell_id": 99, "locations": ""}])
    return images


def write_chammi75(root):
    rng, images, rows = np.random.default_rng(0), {}, []
    layouts = [("hpa0018", ["nucleus", "unknown"])] * 3 + [("idr0001", ["dna"]), ("idr0001", ["dna", "er", "er"])]
    for number, (study, kinds) in enumerate(layouts):
        name, top = f"00{number}", "CHAMMI-75_test" if number == 2 else "CHAMMI-75_train"
        images[name] = picture(rng, (len(kinds), 8 + number, 9), 0)
        for place, kind in reversed(list(enumerate(kinds))):
            path = f"{top}/{study}/{name}-ch{place}.png"
            save_png(root / path, images[name][place])
            rows.append(
                {"experiment.study": study, "storage.path": path, "imaging.multi_channel_id": name}
                | {"imaging.channel": place + 1, "imaging.channel_type": kind, "geometry.channels": len(kinds)}
            )
    write_csv(root / "CHAMMI-75_small_metadata.csv", rows)
    return images
