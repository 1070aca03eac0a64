"""Reads a proposer's reply, and checks that it kept the instruction's language."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from promptvet.notices import Notice
from promptvet.search.recipe import Part
from promptvet_metrics.values import quote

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


THOUGHTS = ("findings", "suspects", "reasoning", "analysis", "thinking", "thought")
WHOLE = ("new_instruction", "instruction", "new_prompt")
# The most text that can stand beside a rule's tags, if they are markup and not a prompt's own.
CHATTER_CHARS = 200

_FENCE = re.compile(
    r"(.*?)^(```+|~~~+) *(?:|te?xt|plaintext|markdown|md|prompt|jinja2?) *\n(.*)\n\2 *$(.*)", re.S | re.M
)
_ABOUT_A_PROMPT = re.compile(r"prompt|instruction|version|提示词|指令|版本", re.I)
_OPENING = re.compile(
    r"\A(?:sure|certainly|of course|okay|here|below|好的|以下|下面|这是)[^\n]*"
    r"(?:prompt|instruction|version|提示词|指令|版本)[^\n]*[:：]\s*\n",
    re.I,
)
_CLOSING = re.compile(
    r"\n\s*\n(?:let me know|i hope|hope this|this (?:version|should)|希望|如需|如果需要)[^\n]*\Z", re.I
)
_ESCAPE_CODE = re.compile(r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\x[89a-f][0-9a-f]|&#x?[0-9a-f]{3,6};", re.I)
_LEFTOVER = re.compile(
    rf'</?(?:{"|".join([*WHOLE, *THOUGHTS[:2], "edit", "old", "new"])})>|\[\[ ## |\A```.*```\Z|\A\{{\s*"', re.S
)


class UnusableReply(Exception):
    pass


def tagged(name: str, reply: str) -> list[str]:
    return [each.strip() for each in re.findall(rf"<{name}>(.*?)</{name}>", reply, re.S)]


def findings_in(reply: str) -> str:
    return next((found[0] for name in THOUGHTS if name != "suspects" and (found := tagged(name, reply))), "")


def suspects_in(reply: str) -> dict[int, str]:
    lines = "\n".join(tagged("suspects", reply))
    return {int(n): why.strip() for n, why in re.findall(r"^\W*(?:case )?(\d{1,9})\W*?[:：](.+)", lines, re.M | re.I)}


def changed_by(reply: str, part: Part) -> Part:
    """Raises UnusableReply. Tags that the instruction itself holds are its text, and no markup."""
    current, reply = part.instruction_with_rules, re.sub(r"\r\n?", "\n", reply)
    for name in WHOLE:
        if f"<{name}>" not in current and (whole := re.match(rf".*<{name}>(.*)</{name}>", reply, re.S)):
            return _rewritten(part, whole[1])
    reply = _bare(reply, current)
    edits, rules = ([] if f"<{name}>" in current else tagged(name, reply) for name in ("edit", "rule"))
    if not edits and (not rules or len(re.sub(r"<rule>.*?</rule>", "", reply, flags=re.S)) > CHATTER_CHARS):
        return _rewritten(part, reply)
    if edits:
        for edit in edits:
            current = _edited(current, edit)
        part = replace(part.rewritten(_checked(current, part)), rules=())
    new = [_checked(each, part) for each in dict.fromkeys(rules) if each and part.syntax.escape(each) not in current]
    return replace(part, rules=(*part.rules, *new))


def _bare(reply: str, current: str) -> str:
    """Without the proposer's thoughts. They start a line, unlike tags that an instruction speaks of."""
    names = "|".join(name for name in THOUGHTS if f"<{name}>" not in current)
    return re.sub(rf"^\s*(?:<({names})>.*?</\1>\s*)+", "", reply, flags=re.S | re.M).strip()


def _rewritten(part: Part, text: str) -> Part:
    current = part.instruction_with_rules
    text = _checked(_without_chatter(text.strip(), current), part)
    return replace(part.rewritten(text + current[len(current.rstrip("\n")) :]), rules=())


def _without_chatter(text: str, current: str) -> str:
    """A fence holds the instruction if what is around it only speaks of it. Otherwise it is the instruction's own."""
    if fenced := _FENCE.fullmatch(text):
        before, body, after = fenced[1].strip(), fenced[3].strip(), fenced[4].strip()
        is_own = "```" in before or (before in current if before else current.startswith(fenced[2]))
        speaks_of_it = len(before) <= CHATTER_CHARS and _ABOUT_A_PROMPT.search(before)
        if not is_own and (speaks_of_it or len(body) > len(before + after)):
            return body
    if (opening := _OPENING.match(text)) and opening[0].strip() not in current:
        return _CLOSING.sub("", text[opening.end() :]).strip("-\n ")
    return text


def _edited(text: str, edit: str) -> str:
    old, new = ((tagged(name, edit) or [""])[0] for name in ("old", "new"))
    if not old or text.count(old) != 1:
        raise UnusableReply(Notice("trial.why_no_passage", text=quote(old, 60)))
    start = text.index(old)
    before, after = text[:start], text[start + len(old) :]
    if new or (before and not before[-1].isspace()):
        return before + new + after
    # The break after a deleted passage goes with it, or for the last passage the one before it.
    return before + after.lstrip() if after.strip() else before.rstrip() + after


def _checked(text: str, part: Part) -> str:
    current = part.instruction_with_rules
    if not text.strip():
        raise UnusableReply(Notice("trial.why_empty"))
    if any(each not in current for each in _LEFTOVER.findall(text)):
        raise UnusableReply(Notice("trial.why_wrapped", text=quote(text, 60)))
    if any(each not in current for each in _ESCAPE_CODE.findall(text)):
        raise UnusableReply(Notice("trial.why_escaped", text=quote(text, 60)))
    return text
