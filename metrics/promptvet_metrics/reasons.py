"""`Reason`: a translatable message, such as a metric's explanation of its score.

A reason keeps its key and arguments, so it can be shown in English or Chinese long after it was made:

    >>> reason = Reason("metric.missing", items="refund")
    >>> reason, reason.kind, reason.arguments
    ('missing: refund', 'metric.missing', {'items': 'refund'})

The wording comes from a "catalogue": a folder with a YAML file for each language and section. For the example,
`reason.say("zh")` looks up the key `missing` in catalogue/zh/metric.yaml. Each entry is a `str.format` template. An
argument may be another reason, or a list, whose format spec is the separator, as in `{items:, }`.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any, ClassVar, Literal, Self

import yaml

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = ("en", "zh")

_MAX_RECOGNISED_CHARS = 300

Argument = str | float | Sequence[str]


class Reason(str):
    """A message from the catalogue: its `kind`, such as "metric.missing", and the `arguments` that fill it in.

    The public API and the JSON promise plain English strings, so a reason is also that string. Slicing, joining or
    formatting it gives ordinary text, which stays English: to build on a reason, pass it as an argument of another.
    """

    catalogues: ClassVar[tuple[Path, ...]] = (Path(__file__).parent / "catalogue",)
    """The folders to look in. The first folder that has a section's file supplies that whole section.

    The optimiser's subclass, `promptvet.notices.Notice`, puts its own folder before this one.
    """

    kind: str
    arguments: dict[str, Argument]

    def __new__(cls, kind: str, /, **arguments: Argument) -> Self:
        return cls.restore(kind, arguments, _fill(_template(cls.catalogues, kind, "en"), arguments, "en"))

    @classmethod
    def restore(cls, kind: str, arguments: dict[str, Argument], english: str) -> Self:
        """Returns a reason that was stored. It keeps its English, even if the catalogue has been reworded since."""
        reason = str.__new__(cls, english)
        reason.kind, reason.arguments = kind, arguments
        return reason

    @property
    def english(self) -> str:
        """The message as an ordinary string."""
        return str.__str__(self)

    def say(self, language: Language) -> str:
        """Returns the message in a language, or in English if its entry has since been removed or needs other data."""
        if language == "en":
            return self.english
        try:
            return _fill(_template(self.catalogues, self.kind, language), self.arguments, language)
        except KeyError:
            return self.english

    def map_text(self, change: Callable[[str], str]) -> Self:
        """Returns the same message with `change` applied to each text among its arguments, at any depth.

        This is how an API key is masked in an error. `str.replace` would give plain English, which can no longer be
        translated.

        >>> Reason("metric.missing", items="key sk-123").map_text(lambda text: text.replace("sk-123", "***")).arguments
        {'items': 'key ***'}
        """

        def changed(argument: Any) -> Any:
            if isinstance(argument, Reason):
                return argument.map_text(change)
            if isinstance(argument, str):
                return change(argument)
            return [changed(item) for item in argument] if isinstance(argument, list | tuple) else argument

        return type(self)(self.kind, **{name: changed(argument) for name, argument in self.arguments.items()})

    def __str__(self) -> str:
        # So that `str(error)` gives back the reason that an exception was raised with.
        return self

    # Copying and pickling would otherwise pass the English text to `__new__` as the kind.
    def __reduce__(self) -> tuple[Any, ...]:
        return self.restore, (self.kind, self.arguments, self.english)


def say(text: str, language: Language) -> str:
    """Returns a reason in the language. Any other text, such as a user's or a judge's own words, stays as it is."""
    return text.say(language) if isinstance(text, Reason) else text


def recognised(text: str, prefix: str = "library.") -> str:
    """Returns a library's error message as a reason, if a kind that starts with `prefix` has those very words.

    >>> say(recognised("must be less than 0.5"), "zh")
    '必须小于 0.5'
    """
    if isinstance(text, Reason) or len(text) > _MAX_RECOGNISED_CHARS:
        return text
    section, start = prefix.split(".")
    for kind in (f"{section}.{key}" for key in read_section(Reason.catalogues, section, "en") if key.startswith(start)):
        template = _template(Reason.catalogues, kind, "en")
        pattern = "".join(re.escape(words) + (f"(?P<{name}>.+)" if name else "") for words, name, _, _ in template)
        if found := re.fullmatch(pattern, text):
            return Reason(kind, **found.groupdict())
    return text


@cache
def read_section(catalogues: tuple[Path, ...], section: str, language: Language) -> dict[str, Any]:
    """Returns one section's messages by key. Raises KeyError if no catalogue has the section."""
    for folder in catalogues:
        if (path := folder / language / f"{section}.yaml").exists():
            return dict(yaml.safe_load(path.read_text("utf-8")))
    raise KeyError(section)


# A parsed template, as `Formatter.parse` gives it: (literal text, field name, format spec, conversion) for each field.
_Template = tuple[tuple[str, str | None, str | None, str | None], ...]


@cache
def _template(catalogues: tuple[Path, ...], kind: str, language: Language) -> _Template:
    section, key = kind.split(".")
    return tuple(Formatter().parse(read_section(catalogues, section, language)[key]))


def _fill(template: _Template, arguments: dict[str, Argument], language: Language) -> str:
    pieces = []
    for text, name, spec, _ in template:
        pieces.append(text)
        if name:
            pieces.append(_format(arguments[name], spec or "", language))
    return "".join(pieces)


def _format(argument: Argument, spec: str, language: Language) -> str:
    if isinstance(argument, str):
        return say(argument, language)
    if isinstance(argument, list | tuple):
        return spec.join(say(item, language) for item in argument)
    return format(argument, spec)
