"""Reads what a report shows from a run folder, at any point of the run."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sst_ray import storage
from sst_ray.data.rows import SCHEMA
from sst_ray.errors import InputError
from sst_ray.models.delivery import run_file
from sst_ray.reporting.summary import FORMAT, SUMMARY
from sst_ray.reporting.tables import csv_bytes

EXAMPLES = "examples.json"
_MOST_ROWS = 100_000
_MOST_PIECES = 24
_LABEL_COLUMNS = [*SCHEMA.names, "score"]


@dataclass
class StoredRun:
    url: str
    summary: dict[str, Any]

    @classmethod
    def at(cls, url: str) -> "StoredRun":
        try:
            summary = storage.read_json(run_file(url, SUMMARY))
        except (OSError, ValueError) as error:
            raise InputError(f"{url}/summary.json cannot be read: {error}. Copy it again or check access.") from error
        if summary is None:
            raise InputError(f"{url} holds no run (summary.json is missing). Give the --out folder of a run.")
        if not isinstance(summary, dict) or summary.get("format") != FORMAT or "metric" not in summary:
            raise InputError(f"{url}/summary.json is not that of a run of this version. Give another folder.")
        return cls(url, summary)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def home(self) -> str:
        """The folder that holds `stages/`. For a trial it is the sweep's."""
        return self.url.rsplit("/", self.summary["home"].count(".."))[0]

    def examples(self) -> dict[str, Any] | None:
        return storage.read_json(run_file(self.url, EXAMPLES)) if self.summary["metric"] != "accuracy" else None

    def curves(self) -> list[tuple[str, list[list[float]]]]:
        """Each fit's name and curve. The summary names a stage only once it has finished."""
        names = {stage["key"]: stage["name"] for stage in self.summary["stages"]}
        records = [(name, self._stage_json(key, "record")) for key, name in names.items()]
        if self.summary["status"] != "done" and self.home == self.url:
            others = (key for key in storage.names_in(f"{self.home}/stages") if key not in names)
            records += [("unfinished fit", self._stage_json(key, "progress")) for key in others]
        return [(name, record["curve"]) for name, record in records if record.get("curve")]

    def confusions(self) -> dict[str, Any] | None:
        judged = self.summary["judged_on"] and self.summary["metric"] == "accuracy"
        return storage.read_json(run_file(self.url, "confusions.json")) if judged else None

    def pseudo_labels(self) -> tuple[pa.Table, int] | None:
        """The latest pseudo-labels, or a sample of them, and how many there are in all."""
        path = self.summary.get("pseudo_labels")
        if files := path and storage.parquet_files(f"{self.home}/{path}"):
            shown, tables, total = files[:: -(-len(files) // _MOST_PIECES)], list[pa.Table](), 0
            for url in shown:
                fs, where = storage.filesystem(url)
                with fs.open(where) as file:
                    parquet = pq.ParquetFile(file)
                    first = next(parquet.iter_batches(_MOST_ROWS // len(shown), columns=_LABEL_COLUMNS))
                    tables, total = [*tables, pa.Table.from_batches([first])], total + parquet.metadata.num_rows
            return pa.concat_tables(tables), self.summary.get("pseudo_labelled", total)
        stages = self._stages_named(r".*/label")
        rows = self._predictions(stages[-1]) if stages else None
        return (rows, stages[-1]["images"]) if rows and "score" in rows.column_names else None

    def left_out_groups(self) -> pa.Table | None:
        """A few images of each group of those that were left out of training."""
        path = self.summary.get("left_out", {}).get("groups")
        return storage.read_table(f"{self.home}/{path}") if path and storage.exists(f"{self.home}/{path}") else None

    def checked_rows(self) -> pa.Table | None:
        """Where the labelled images are. A run keeps that only in the stage that embedded or checked them."""
        stages = self._stages_named(r"baseline/embed-\d+px|.*/validate")
        return self._predictions(stages[0]) if stages else None

    def label_next(self) -> pa.Table | None:
        url = f"{self.url}/label_next.parquet"
        return storage.read_table(url, _LABEL_COLUMNS) if storage.exists(url) else None

    def csv_rows(self, name: str) -> list[dict[str, str]]:
        if not storage.exists(f"{self.url}/{name}"):
            return []
        text = io.StringIO(storage.read_bytes(f"{self.url}/{name}").decode(), newline="")
        return [{column: _as_given(cell) for column, cell in row.items()} for row in csv.DictReader(text)]

    def _stages_named(self, pattern: str) -> list[dict[str, Any]]:
        return [stage for stage in self.summary["stages"] if re.fullmatch(pattern, stage["name"])]

    def _stage_json(self, key: str, name: str) -> dict[str, Any]:
        return storage.read_json(f"{self.home}/stages/{key}/{name}.json") or {}

    def _predictions(self, stage: dict[str, Any]) -> pa.Table | None:
        """The readable rows of pieces from all over the stage. None if the stage's folder has been deleted."""
        record = self._stage_json(stage["key"], "record")
        if not (pieces := record.get("pieces")):
            return None
        are_embedded = "index_files" in record  # then they were all readable, and have no predictions
        columns = SCHEMA.names if are_embedded else [*_LABEL_COLUMNS, "cause"]
        table = pa.concat_tables(
            storage.read_table(f"{self.home}/stages/{stage['key']}/labels/{name}", columns)
            for name in pieces[:: -(-len(pieces) // _MOST_PIECES)]
        )
        return table if are_embedded else table.filter(table["cause"].is_null())


def _as_given(cell: str) -> str:
    """Without the mark that keeps a spreadsheet from running the text."""
    return cell[1:] if cell.startswith("'") and csv_bytes([[cell[1:]]]) == csv_bytes([[cell]]) else cell
