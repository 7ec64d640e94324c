"""Measurements, one JSON line each, written as they come. Files merge with `cat`."""

import json
from pathlib import Path
from typing import Any


class Results:
    """A later line replaces an earlier one with the same key."""

    def __init__(self, path: Path, conditions: dict[str, Any]) -> None:
        self._path = path
        self.conditions = conditions
        self._records: dict[tuple, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_text().splitlines() if path.exists() else []
        for record in map(json.loads, filter(str.strip, lines)):
            # Lines from another model, CPU, thread count or scale stay, but are never mixed in.
            if record["conditions"] == conditions:
                self._records[tuple(record["key"])] = record["value"]

    def get(self, *key: str | int) -> Any:
        return self._records.get(key)

    def under(self, *start: str) -> list[Any]:
        values = (value for key, value in self._records.items() if key[: len(start)] == start)
        return [value for value in values if value is not None]

    def forget(self, *start: str) -> None:
        for key in [key for key in self._records if key[: len(start)] == start]:
            self.add(*key, value=None)

    def add(self, *key: str | int, value: Any) -> None:
        self._records[key] = value
        with self._path.open("a") as file:
            print(
                json.dumps({"key": key, "value": value, "conditions": self.conditions}), file=file
            )
