"""Upgrades from older format versions, for fields whose meaning has changed.

A new field needs no migration: give it a ``Field.default``.
"""

from collections.abc import Callable, Mapping
from typing import Any

type Migration = Callable[[dict[str, Any]], dict[str, Any]]

MIGRATIONS: list[Mapping[str, Migration]] = []
"""Entry i upgrades version i + 1 to i + 2, so appending one raises the format version.

A key is the name of a record, of an estimator (its state), or ``"<estimator>.parameters"``. Its
function maps the decoded values by name to those of the next version.
"""


def get_format_version() -> int:
    return len(MIGRATIONS) + 1


def migrate_values(name: str, values: dict[str, Any], file_version: int) -> dict[str, Any]:
    for migrations in MIGRATIONS[file_version - 1 :]:
        if name in migrations:
            values = migrations[name](values)
    return values
