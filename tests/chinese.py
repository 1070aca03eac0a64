"""Finds English in what should be Chinese."""

import re

COMMAND = re.compile(r"`[^`\n]*`|\b(?:promptvet|git) [!-~ ]*|--[\w-]+(?: [A-Z]+\b)?")
NAME = re.compile(r"[\w-]*(?:[\d_./@^][A-Za-z]|[A-Za-z][\d_/@^]|[A-Za-z]\.\w)[\w./@^-]*", re.ASCII)
# An id or a hash may happen to have letters only.
HASH = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}|\b(?:gen-)?[0-9a-f]{8,}\b", re.ASCII)
# What a Chinese engineer writes in Latin letters too.
BORROWED = {"JSON", "MLflow", "YAML", "alpha", "kappa", "token", "schema", "MB", "Ctrl-C", "Markdown", "Cohen", "ID"}


def english_in(text, *names):
    """The words in Latin letters, but for commands, keys, file names, ids and the given `names`."""
    words = re.findall(r"[A-Za-z][A-Za-z'-]*[A-Za-z]", NAME.sub(" ", HASH.sub(" ", COMMAND.sub(" ", text))))
    return [each for each in words if each not in BORROWED and each not in names]
