"""The report of `ns.audit_concepts`."""

import re
from pathlib import Path

from nullsight.concepts.pixels import encode
from nullsight.concepts.report.findings import ConceptResults, is_eight_bit
from nullsight.concepts.report.page import page
from nullsight.reports.storage import write_together


class ConceptReport(ConceptResults):
    """What `ns.audit_concepts` returns: its findings, with their page and their forged tokens as files."""

    def html(self) -> str:
        return page(self)

    def save(self, folder: str | Path, *, witnesses: bool = True) -> Path:
        """As every report, and each forged set of pictures as PNG files under `tokens/`."""
        root = Path(folder) / "tokens"
        files: dict[Path, bytes] = {}
        for index, finding in enumerate(self.findings if witnesses else ()):
            for layer, tokens in finding.witnesses.items():
                if is_eight_bit(tokens):
                    place = root / _slug(index, finding.concept) / _slug(list(finding.layers).index(layer), layer)
                    paths = (place / f"forged-{row:04}.png" for row in finding.rows)
                    files |= dict(zip(paths, encode(tokens, format="PNG"), strict=True))
        write_together(files)
        saved = super().save(folder, witnesses=witnesses)
        for earlier in set(root.glob("[0-9]*-*/[0-9]*-*/forged-[0-9]*.png")) - set(files):
            earlier.unlink()
        return saved


def _slug(index: int, name: str) -> str:
    """A folder's name that is safe and unique, whatever the user called the thing."""
    return f"{index}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:40].strip('-')}"
