"""Parquet files, whose size on disk says little of their size in memory."""

import json
from pathlib import Path

from .content import require_size
from .rows import Table, field_name, numbered_rows


def parquet_table(path: Path, most: int | None) -> Table:
    """At least `most` rows if there are as many, with the class names that `datasets` stored beside them."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        records: list[object] = []
        size = 0
        for batch in file.iter_batches(64):
            size += batch.nbytes
            require_size(size, path)
            records += batch.to_pylist()
            if most is not None and len(records) >= most:
                break
    class_names = {}
    for column, feature in description.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[field_name(column)] = feature["names"]
    return Table(str(path), numbered_rows(f"{path}, row", records), class_names=class_names)
