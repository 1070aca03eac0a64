"""Shows cases' images and PDFs in the report, which holds them, and on the review page, which fetches them.

The journal has only references to the files, so a file is shown if it is still in the project, and is unchanged.
"""

from collections.abc import Iterable
from pathlib import Path

from markupsafe import Markup

from promptvet.notices import Language, Notice, say
from promptvet_metrics import Case, MetricError
from promptvet_metrics.attachments import PDF, data_url, found_near, preview
from promptvet_metrics.records import Message, Part

# How much a report may hold of all its files together, and of one.
MAX_REPORT_BYTES = 15_000_000
MAX_FILE_BYTES = 2_000_000

_FIGURE = Markup(
    '<figure class="attachment" style="margin:.5rem 0">{}<figcaption class="note">{}</figcaption></figure>'
)
_IMAGE = Markup('<img src="{}" alt="{}" style="max-width:100%;max-height:40rem;border:1px solid #8884">')
_LINK = Markup('<a href="{}" download="{}">{}</a>')


class Gallery:
    """Writes the attachments of one report as HTML. Once the report has no more room, it gives only their names.

    `folder` is where the run's experiment is now.
    """

    def __init__(self, language: Language, folder: Path) -> None:
        self._folder = folder
        self._language = language
        self._room = MAX_REPORT_BYTES

    def __call__(self, case_input: str | list[Message]) -> Markup:
        """Returns a figure for each attachment of an input: an image, or a link that saves a PDF."""
        return Markup().join(map(self._figure, Case("", case_input).attachments))

    def _figure(self, attachment: Part) -> Markup:
        name = Path(attachment["path"]).name
        try:
            media_type, content = preview(found_near(attachment, self._folder)) if self._room > 0 else ("", b"")
        except MetricError:
            return _FIGURE.format("", f"{name} · {say(Notice('attachment.gone'), self._language)}")
        if not 0 < len(content) <= MAX_FILE_BYTES:
            return _FIGURE.format("", f"{name} · {say(Notice('attachment.left_out'), self._language)}")
        self._room -= len(content)
        url = data_url(media_type, content)
        if media_type == PDF:
            return _FIGURE.format("", _LINK.format(url, Path(name).with_suffix(".pdf"), name))
        return _FIGURE.format(_IMAGE.format(url, name), name)


def attachment_response(shown: Iterable[Part], sha256: str) -> tuple[bytes, int, dict[str, str]]:
    """Returns the body, status and headers that serve the file with this hash, if it is among those `shown`."""
    try:
        media_type, content = preview(next(part for part in shown if part["sha256"] == sha256))
    except (StopIteration, MetricError):
        return b"", 404, {}
    return content, 200, {"Content-Type": media_type}
