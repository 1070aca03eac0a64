"""Parses the replies of the proposer model, the LLM that rewrites a prompt's instruction, and refuses unusable ones.

`rewriting.py` and the third-party strategies call `apply_reply`. A reply should hold a whole new instruction:

    <findings>Refund requests are sent to the wrong queue.</findings>
    <new_instruction>Route the ticket. Refunds go to billing.</new_instruction>

or else changes to the current one:

    <edit><old>Route the ticket.</old><new>Route the ticket to one queue.</new></edit>
    <rule>Refunds go to billing.</rule>

Models often ignore this format, so an untagged reply is taken as the instruction, minus any code fence or chatter.

The last section, from `language_objection`, detects a rewrite that has switched to another language.
"""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from promptvet.notices import Notice
from promptvet.search.control_tokens import without_new_control_tokens
from promptvet.search.origins import with_front_matter
from promptvet.search.recipe import Part
from promptvet_metrics import Transcript
from promptvet_metrics.records import quote

# The tags that models put around a whole new instruction, around their findings, and around any other commentary.
INSTRUCTION_TAGS = ("new_instruction", "instruction", "new_prompt")
FINDINGS_TAGS = ("findings", "reasoning", "analysis", "thinking", "thought")
THOUGHT_TAGS = (*FINDINGS_TAGS, "what_changed", "suspects")
_OWN_TAGS = (*INSTRUCTION_TAGS, "findings", "what_changed", "suspects", "edit", "old", "new")
# The longest text that counts as chatter. With more text than this outside its <rule> tags, a reply is taken to be a
# whole instruction that happens to contain such tags.
MAX_CHATTER_CHARS = 200
# How much one reply may lengthen the one-line description of a field.
MAX_DESCRIPTION_GROWTH_CHARS = 500

# A fenced block: the text before it, its fence, its body, and the text after it.
_FENCE = re.compile(
    r"(.*?)^(```+|~~~+) *(?:|te?xt|plaintext|markdown|md|prompt|jinja2?) *\n(.*)\n\2 *$(.*)", re.S | re.M
)
# The same in any language, since a file of a skill may be a script.
_ANY_FENCE = re.compile(r"(.*?)^(```+|~~~+) *[\w+-]* *\n(.*)\n\2 *$(.*)", re.S | re.M)
_ABOUT_A_PROMPT = re.compile(r"prompt|instruction|version|提示词|指令|版本", re.I)
# Chatter before and after an instruction, such as "Here is the new prompt:" and "Hope this helps".
_OPENING = re.compile(
    r"\A(?:sure|certainly|of course|okay|here|below|好的|以下|下面|这是)[^\n]*"
    r"(?:prompt|instruction|version|提示词|指令|版本)[^\n]*[:：]\s*\n",
    re.I,
)
_CLOSING = re.compile(
    r"\n\s*\n(?:let me know|i hope|hope this|this (?:version|should)|希望|如需|如果需要)[^\n]*\Z", re.I
)
# A character that was written as a Python, JSON or HTML escape, such as \u4e2d.
_ESCAPE_CODE = re.compile(r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\x[89a-f][0-9a-f]|&#x?[0-9a-f]{3,6};", re.I)
# Formatting that is still around an instruction: our tags, DSPy's headings, a fence, or JSON.
_LEFTOVER = re.compile(rf'</?(?:{"|".join(_OWN_TAGS)})>|\[\[ ## |\A```.*```\Z|\A\{{\s*"', re.S)
# A line inside <suspects>, such as "- case 12: this is a refund, not shipping".
_SUSPECT_LINE = re.compile(r"^\W*(?:case )?(\d{1,9})\W*?[:：](.+)", re.M | re.I)


class UnusableReply(Exception):
    """A reply from which no instruction can be taken, and `why`."""

    def __init__(self, why: Notice) -> None:
        super().__init__(why)
        self.why = why


def reply_text(reply: Transcript | str) -> str:
    """Returns the text of what `Task.ask_proposer` gave. Raises UnusableReply if the call failed or was cut short."""
    if isinstance(reply, str):
        raise UnusableReply(Notice("trial.why_proposer_failed", error=reply))
    if reply.truncated:
        raise UnusableReply(Notice("trial.why_cut_short"))
    return reply.output


def proposer_remarks(refusals: Collection[str], replies: int, has_helped: bool) -> list[Notice]:
    """Returns messages for the user, if any of the proposer's replies were refused, and if none of them helped."""
    remarks = []
    if refusals:
        ((why, _),) = Counter(refusals).most_common(1)
        remarks.append(Notice("search.unusable", count=len(refusals), replies=replies, why=why))
    if replies and not has_helped:
        remarks.append(Notice("search.proposer_useless", replies=replies))
    return remarks


def findings_in(reply: str) -> str:
    """Returns what the proposer says that it found, or an empty text."""
    return _first_tagged(reply, *FINDINGS_TAGS)


def change_in(reply: str) -> str:
    """Returns what the proposer says that it changed, or an empty text."""
    return _first_tagged(reply, "what_changed")


def suspects_in(reply: str) -> dict[int, str]:
    """Returns why the proposer doubts a case's expected answer, by the case's number."""
    lines = "\n".join(_tagged("suspects", reply))
    return {int(number): why.strip() for number, why in _SUSPECT_LINE.findall(lines)}


def apply_reply(reply: str, part: Part) -> Part:
    """Returns the prompt part after applying a reply: a whole new instruction, or edits and added rules.

    A tag that already occurs in the current instruction is treated as ordinary text. Chat control tokens that the
    instruction lacks are dropped. Raises UnusableReply.
    """
    current = part.instruction_with_rules
    reply = without_new_control_tokens(re.sub(r"\r\n?", "\n", reply), current)
    for tag in INSTRUCTION_TAGS:
        if f"<{tag}>" not in current and (match := re.match(rf".*<{tag}>(.*)</{tag}>", reply, re.S)):
            return _rewritten(part, match[1], is_tagged=True)

    reply = _without_thoughts(reply, current)
    edits = [] if "<edit>" in current else _tagged("edit", reply)
    rules = [] if "<rule>" in current else _tagged("rule", reply)
    beside_rules = re.sub(r"<rule>.*?</rule>", "", reply, flags=re.S)
    if not edits and (not rules or len(beside_rules) > MAX_CHATTER_CHARS):
        return _rewritten(part, reply, is_tagged=False)

    if rules and part.kind == "code":
        raise UnusableReply(Notice("trial.why_rule_in_code"))
    if edits:
        for edit in edits:
            current = _edited(current, edit)
        _check_text(current, part)
        part = replace(part.rewritten(current), rules=())
    new_rules = [rule for rule in dict.fromkeys(rules) if rule and part.syntax.escape(rule) not in current]
    for rule in new_rules:
        _check_text(rule, part)
    changed = replace(part, rules=(*part.rules, *new_rules))
    _check_length(changed.instruction_with_rules, part)
    return changed


def _tagged(tag: str, reply: str) -> list[str]:
    return [text.strip() for text in re.findall(rf"<{tag}>(.*?)</{tag}>", reply, re.S)]


def _first_tagged(reply: str, *tags: str) -> str:
    return next((text for tag in tags for text in _tagged(tag, reply)), "")


def _without_thoughts(reply: str, current: str) -> str:
    """Removes commentary, such as <findings>…</findings>, from a reply.

    Only tags at the start of a line count, since an instruction may mention such a tag in the middle of a sentence.
    """
    tags = "|".join(tag for tag in THOUGHT_TAGS if f"<{tag}>" not in current)
    return re.sub(rf"^\s*(?:<({tags})>.*?</\1>\s*)+", "", reply, flags=re.S | re.M).strip()


def _rewritten(part: Part, text: str, is_tagged: bool) -> Part:
    """Returns the part with a whole new instruction, which ends in the same line breaks as the old one."""
    current = part.instruction_with_rules
    text = unwrapped(text, current, is_tagged) if part.origin else _without_chatter(text.strip(), current)
    _check_text(text, part)
    _check_length(text, part)
    if part.origin and part.origin.is_instructions and part.kind != "code":
        text = with_front_matter(text, current)
    line_breaks = current[len(current.rstrip("\n")) :]
    return replace(part.rewritten(text + line_breaks), rules=())


def _without_chatter(text: str, current: str) -> str:
    """Strips remarks such as "Here is the new prompt:", and a surrounding code fence, from a new instruction.

    A fenced block is the instruction if the text before it introduces a prompt, or if the block is most of the reply.
    But a fence that the `current` instruction already has in that place, such as a sample of output, is kept.
    """
    if fenced := _FENCE.fullmatch(text):
        before, fence, body, after = (group.strip() for group in fenced.groups())
        is_part_of_instruction = "```" in before or (before in current if before else current.startswith(fence))
        introduces_a_prompt = len(before) <= MAX_CHATTER_CHARS and _ABOUT_A_PROMPT.search(before)
        if not is_part_of_instruction and (introduces_a_prompt or len(body) > len(before + after)):
            return body
    opening = _OPENING.match(text)
    if opening and opening[0].strip() not in current:
        return _CLOSING.sub("", text[opening.end() :]).strip("-\n ")
    return text


def unwrapped(text: str, current: str, is_tagged: bool) -> str:
    """Strips chatter and a surrounding code fence from a new file or docstring, and keeps the fences inside it.

    Such a text may consist mostly of samples of code. So a fence surrounds it only if the reply starts with the fence,
    or, in a reply with no tags, if what comes first reads as a remark and not as the start of the text.
    """
    # A first line that is indented keeps its place among the others.
    text = textwrap.dedent(text).strip()
    first_line = current.strip().partition("\n")[0]
    fenced = _ANY_FENCE.fullmatch(text)
    if fenced and not current.startswith(fenced[2]):
        before, _, body, after = (group.strip() for group in fenced.groups())
        is_a_remark = not is_tagged and not before.startswith(("---", "#", first_line))
        starts_the_text = body.startswith(("---", first_line))
        introduces_it = _OPENING.search(before.rpartition("\n")[2] + "\n")
        is_whole_reply = not before and not after
        if is_whole_reply or (is_a_remark and (not before or starts_the_text or introduces_it)):
            return body
    opening = _OPENING.match(text)
    if opening and opening[0].strip() not in current:
        return _CLOSING.sub("", text[opening.end() :]).strip()
    return text


def _edited(text: str, edit: str) -> str:
    """Applies one <edit> to the text. Raises UnusableReply unless its <old> passage occurs exactly once."""
    old = _first_tagged(edit, "old")
    new = _first_tagged(edit, "new")
    if not old or text.count(old) != 1:
        raise UnusableReply(Notice("trial.why_no_passage", text=quote(old, 60)))
    before, _, after = text.partition(old)
    if new or (before and not before[-1].isspace()):
        return before + new + after
    # A deletion also removes the white space after the passage, or before it if the passage ends the text.
    return before + after.lstrip() if after.strip() else before.rstrip() + after


def _check_text(text: str, part: Part) -> None:
    """Raises UnusableReply if new text is empty, or has leftover markup or escape codes that the part did not have."""
    current = part.instruction_with_rules
    if not text.strip():
        raise UnusableReply(Notice("trial.why_empty"))
    leftovers = [leftover for leftover in _LEFTOVER.findall(text) if leftover not in current]
    if part.kind == "code":
        # JSON and escape codes are at home in a script or a data file.
        leftovers = [leftover for leftover in leftovers if not leftover.startswith("{")]
    if leftovers:
        raise UnusableReply(Notice("trial.why_wrapped", text=quote(text, 60)))
    if part.kind != "code" and any(code not in current for code in _ESCAPE_CODE.findall(text)):
        raise UnusableReply(Notice("trial.why_escaped", text=quote(text, 60)))


def _check_length(text: str, part: Part) -> None:
    """Raises UnusableReply if a description of one line has grown into an essay."""
    limit = len(part.instruction) + MAX_DESCRIPTION_GROWTH_CHARS
    if part.kind == "description" and "\n" not in part.instruction and len(text) > limit:
        raise UnusableReply(Notice("trial.why_long_description", length=len(text), limit=limit))


# Detecting a change of language. A script is a writing system, such as Latin or Chinese.

# An instruction may name things in another script, so the old script need only keep this share of the words.
MIN_SHARE_OF_SCRIPT = 1 / 3
# The scripts that are written without spaces, keyed by the first word of their characters' Unicode names.
UNSPACED_SCRIPTS = {"CJK": "Chinese", "HIRAGANA": "Japanese", "KATAKANA": "Japanese", "THAI": "Thai"}
# This many characters of such a script count as one word.
CHARS_PER_WORD = 2
# The scripts whose names can be translated in messages.
SCRIPT_NAMES = {"Chinese": "trial.script_chinese", "Japanese": "trial.script_japanese", "Latin": "trial.script_latin"}
# The languages in Latin script that are told apart. With every language enabled, English can pass for a creole.
LATIN_LANGUAGES = ["en", "fr", "de", "es", "pt", "it", "nl", "sv", "pl", "cs", "ro", "tr", "id", "vi"]
# Very short texts can pass for any language. So both texts need MIN_WORDS words, and each must be MIN_ODDS times as
# likely to be in its own language as in the other text's.
MIN_WORDS = 3
MIN_ODDS = 8


class _Word(NamedTuple):
    """A run of letters in one script."""

    script: str
    text: str


def language_objection(before: str, after: str, names: str) -> Notice | None:
    """Returns a reason to refuse the text `after` if it is in another language than `before`, or else None.

    `names` is a text whose words are ignored, such as the class labels, which may be in any language.
    """
    change = change_of_script(before, after, names) or change_of_latin_language(before, after, names)
    return Notice("trial.why_language", change=change) if change else None


def change_of_script(before: str, after: str, names: str) -> Notice | None:
    """Returns a change such as "Chinese to Latin script", or None. Words in `before` or `names` do not count."""
    old_script = _main_script(_words(before))
    if not old_script:
        return None
    new_words = [word for word in _words(after) if word.script == old_script or word.text not in before + names]
    amounts = _amounts_by_script(new_words)
    if amounts[old_script] >= MIN_SHARE_OF_SCRIPT * amounts.total():
        return None
    return Notice("trial.language_script", before=_script_name(old_script), after=_script_name(_main_script(new_words)))


def change_of_latin_language(before: str, after: str, names: str) -> Notice | None:
    """Returns a change between two languages in Latin script, such as "en to fr", or None unless it is certain."""
    ignored = set(names.split())

    def latin_words(text: str) -> list[str]:
        return [word.text for word in _words(text) if word.script == "Latin" and word.text not in ignored]

    old_words = latin_words(before)
    new_words = latin_words(after)
    if min(len(old_words), len(new_words)) < MIN_WORDS or _main_script(_words(before)) != "Latin":
        return None
    try:
        identifier = _language_identifier()
    except OSError:
        # Its model is unpacked to a temporary file. On a full disk, the journal's own error is the one to show.
        return None
    old_odds = dict(identifier.rank(" ".join(old_words)))
    new_odds = dict(identifier.rank(" ".join(new_words)))
    old = max(old_odds, key=lambda language: old_odds[language])
    new = max(new_odds, key=lambda language: new_odds[language])
    if old_odds[old] > MIN_ODDS * old_odds[new] and new_odds[new] > MIN_ODDS * new_odds[old]:
        return Notice("trial.language_code", before=old, after=new)
    return None


@cache
def _language_identifier() -> Any:
    # Imported late: its model takes a moment to load.
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(LATIN_LANGUAGES)
    return identifier


def _words(text: str) -> list[_Word]:
    """Splits a text into runs of letters of one script. Digits, spaces and punctuation are left out."""
    runs = groupby(unicodedata.normalize("NFKC", text), _script_of)
    words = [_Word(script, "".join(letters)) for script, letters in runs if script]
    # Beside kana, Chinese characters are Japanese.
    if any(word.script == "Japanese" for word in words):
        return [word._replace(script="Japanese") if word.script == "Chinese" else word for word in words]
    return words


def _script_of(char: str) -> str:
    """Returns a letter's script, or an empty text for any other character."""
    if not char.isalpha():
        return ""
    name = unicodedata.name(char, "").replace("-", " ").partition(" ")[0]
    return UNSPACED_SCRIPTS.get(name, name.title())


def _amounts_by_script(words: list[_Word]) -> Counter[str]:
    """Returns the amount of text in each script: 1 per character if it has no spaces, or `CHARS_PER_WORD` per word."""
    amounts: Counter[str] = Counter()
    for word in words:
        amounts[word.script] += len(word.text) if word.script in UNSPACED_SCRIPTS.values() else CHARS_PER_WORD
    return amounts


def _main_script(words: list[_Word]) -> str:
    """Returns the script with the most text, or "" if there are no words."""
    amounts = _amounts_by_script(words)
    return max(amounts, key=lambda script: amounts[script], default="")


def _script_name(script: str) -> str:
    return Notice(SCRIPT_NAMES[script]) if script in SCRIPT_NAMES else script
