"""Keep other people's text as text, in each format. HTML is escaped by the templates."""

import re
import unicodedata

_BIDI_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
# An underscore inside a word marks nothing up, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+#=]")
# Some spreadsheets split a line at semicolons, and so start a cell there too.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@－＝＋＠])")
_LATEX = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        # After a row's end, TeX would read these as part of the line break.
        **{char: f"{{{char}}}" for char in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "×": r"$\times$",
        "−": "$-$",
    }
)


def one_line(text: str) -> str:
    """Join the lines of `text`, and spell out the characters that would steer a terminal."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS
        else char
        for char in " ".join(text.split())
    )


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


def spreadsheet(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _FORMULA.sub(r"\1'", one_line(text))
