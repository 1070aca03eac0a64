"""Whether the proposer kept an instruction's language."""

import unicodedata
from collections import Counter
from functools import cache
from itertools import groupby
from typing import Any

# An instruction may name things in another script, so the old one need only keep this share of the words.
LEAST_SHARE = 1 / 3
CHARS_PER_WORD = 2
# Within one script, a few words can pass for any language. So each text must be this much likelier in its own.
SURE = 8
FEWEST_WORDS = 3
# Those in Latin script that are told apart. With every language, English can pass for one of its creoles.
LANGUAGES = ["en", "fr", "de", "es", "pt", "it", "nl", "sv", "pl", "cs", "ro", "tr", "id", "vi"]
UNSPACED = {"CJK": "Chinese", "HIRAGANA": "Japanese", "KATAKANA": "Japanese", "THAI": "Thai"}


def change_of_language(before: str, after: str, known: str) -> str | None:
    """Such as "Chinese to Latin script", or "en to fr". `known` holds names, such as labels, which say nothing."""
    if change := change_of_script(before, after, known):
        return f"{change} script"
    names = set(known.split())
    old, new = ([w for script, w in _words(text) if script == "Latin" and w not in names] for text in (before, after))
    if min(len(old), len(new)) < FEWEST_WORDS or _tally(_words(before)).most_common(1)[0][0] != "Latin":
        return None
    try:
        old_odds, new_odds = (dict(_identifier().rank(" ".join(words))) for words in (old, new))
    except OSError:
        # Its model is unpacked to a temporary file. On a full disk, the journal's own error is the one to show.
        return None
    was, now = (max(odds, key=odds.__getitem__) for odds in (old_odds, new_odds))
    is_sure = old_odds[was] > SURE * old_odds[now] and new_odds[now] > SURE * new_odds[was]
    return f"{was} to {now}" if is_sure else None


@cache
def _identifier() -> Any:
    # Imported late: its model takes a moment to load.
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(LANGUAGES)
    return identifier


def change_of_script(before: str, after: str, known: str) -> str | None:
    """Such as "Chinese to Latin". Foreign words that are in `before` or `known` are names, and count for nothing."""
    if not (old := _words(before)):
        return None
    own = _tally(old).most_common(1)[0][0]
    new = _tally([(script, word) for script, word in _words(after) if script == own or word not in before + known])
    return f"{own} to {new.most_common(1)[0][0]}" if new[own] < LEAST_SHARE * new.total() else None


def _words(text: str) -> list[tuple[str, str]]:
    """Each run of letters, with its script. Beside kana, Chinese characters are Japanese."""
    words = [(script, "".join(run)) for script, run in groupby(unicodedata.normalize("NFKC", text), _script) if script]
    if any(script == "Japanese" for script, _ in words):
        return [("Japanese" if script == "Chinese" else script, word) for script, word in words]
    return words


def _script(char: str) -> str:
    name = unicodedata.name(char, "").replace("-", " ").partition(" ")[0] if char.isalpha() else ""
    return UNSPACED.get(name, name.title())


def _tally(words: list[tuple[str, str]]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for script, word in words:
        tally[script] += len(word) if script in UNSPACED.values() else CHARS_PER_WORD
    return tally
