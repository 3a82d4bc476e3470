"""Reads what `moiety check` prints."""

import re
from dataclasses import dataclass

_ROW = re.compile(r"^(\S.*?) +(?:([\d.]+) [um]s)? +(?:([\d.]+) [MG]B/s)?  (ok|FAILED) +(.*)$", re.MULTILINE)


@dataclass
class Row:
    measured: bool
    ok: bool
    path: str


class Checked:
    def __init__(self, status, output):
        self.status, self.output = status, output
        self.rows = {
            what: Row(float(time or 0) + float(rate or 0) > 0, outcome == "ok", path)
            for what, time, rate, outcome, path in _ROW.findall(output)
        }
        self.faults, self.warnings = (
            re.findall(rf"^{kind}: (.*)", output, re.MULTILINE) for kind in ("FAULT", "WARNING")
        )

    def row(self, start):
        """The first row whose title starts so."""
        found = [row for what, row in self.rows.items() if what.startswith(start)]
        assert found, self.output
        return found[0]

    def assert_intact(self):
        assert self.rows and not self.faults, self.output
        assert all(row.ok and row.measured for row in self.rows.values()), self.output

    def assert_passed(self):
        self.assert_intact()
        assert self.status == 0 and not self.warnings and "nothing looks misconfigured" in self.output, self.output
