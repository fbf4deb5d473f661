"""A sweep's report.html, summary.md and plots."""

from strata.runner.report.page import write_report

__all__ = ["write_report"]
