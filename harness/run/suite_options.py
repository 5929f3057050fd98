"""Copies the options of suite entries that affect a measurement to their cases."""

import dataclasses
from collections.abc import Sequence

from harness.cases.case import Case, FailedCase
from harness.cases.suites import SuiteEntry


def apply_suite_options(cases: Sequence[Case | FailedCase], entries: Sequence[SuiteEntry]) -> list[Case | FailedCase]:
    """Return `cases` with the options of the entry that has their model's name."""
    entry_by_name = {entry.request.name: entry for entry in entries}
    return [
        dataclasses.replace(case, budgets=entry.budgets, classifier=entry.classifier)
        if isinstance(case, Case) and (entry := entry_by_name.get(case.model.name))
        else case
        for case in cases
    ]
