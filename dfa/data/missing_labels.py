"""Whether NA in a column of labels is a missing label, or a class such as North America."""

import re

from dfa.data.samples import listed
from dfa.data.table import MISSING, Table
from dfa.errors import DfaError


def words_that_are_labels(table: Table, name: str, na_label: bool | None) -> list[str]:
    """Those of the column's words that usually mean a missing cell, and here do not. `na_label` overrules."""
    if na_label is False or (na_label is None and table.columns[name].dtype.kind == "f") or table.filled(name).all():
        return []
    words = sorted(set(table.spelt(name)) & set(MISSING) - {""})
    if na_label:
        return words
    others = sorted(set(table.text(name)) - {""})
    return [word for word in words if _is_label(word, others, table.origin, name)]


def _is_label(word: str, others: list[str], origin: str, name: str) -> bool:
    """NA is a label among EU and AS, and is missing among words such as Europe."""
    alike = [other for other in others if _form(other) == _form(word)]
    if word.isalpha() and len(word) == 2 and alike and len(alike) == len(others):
        return True
    codes = [other for other in others if other.isalpha() and other.isupper() and len(other) > 1]
    if word.isalpha() and word.isupper() and codes and len(codes) == len(others):
        raise DfaError(
            f"{origin}: {word} in column {name!r} could be a class, like {listed(others, 8)}, or a missing label. "
            "Say --na-label if it is a class, or --no-na-label to leave its rows out"
        )
    return False


def _form(word: str) -> str:
    """Such as AA for two capitals."""
    return re.sub("[a-z]", "a", re.sub("[A-Z]", "A", word))
