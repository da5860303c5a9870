"""One self-contained page that shows what a plan will train on."""

from reelfeed.report.page import write_empty_report, write_report

__all__ = ["write_empty_report", "write_report"]
