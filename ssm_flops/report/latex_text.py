"""Any text as LaTeX that pdflatex sets as it was typed."""

from __future__ import annotations

import re
import unicodedata

_GREEK = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi
    psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"""
_SYMBOLS = {
    **{"×": "times", "·": "cdot", "±": "pm", "∞": "infty"},
    **{"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∼": "sim"},
    **{"↑": "uparrow", "↓": "downarrow", "→": "rightarrow", "←": "leftarrow", "↔": "leftrightarrow", "∆": "Delta"},
    **{"✓": "surd", "✔": "surd", "✗": "times", "✘": "times", "★": "star", "⋆": "star", "∗": "ast", "ℓ": "ell"},
    **{"♦": "diamondsuit", "♣": "clubsuit", "♠": "spadesuit", "⊕": "oplus", "⊗": "otimes", "′": "prime"},
}


def _letter(name: str) -> str:
    case = "CAPITAL" if name[0].isupper() else "SMALL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be read as its arguments
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "–": "--", "−": "$-$", "⁺": "$^+$", "⁻": "$^-$"},
        **{character: f"$^{digit}$" for digit, character in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
        **{character: f"$_{digit}$" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")},
        **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
        **{_letter(name): f"$\\{name}$" for name in _GREEK.split()},
    }
)
_BEYOND_PDFLATEX = re.compile(r"[^\x00-\u017f‐‑—‘’“”†‡•…‰€™]|[«»ÐðÞþĐđŊŋĄąĘęĮįŲųĦħĸĿŀŉŦŧſ]")  # in its default encoding


def as_latex(text: str) -> str:
    return unicodedata.normalize("NFC", text).translate(_LATEX)


def needs(source: str) -> list[str]:
    """Comments on what the document around this source must have."""
    others = "".join(dict.fromkeys(_BEYOND_PDFLATEX.findall(source)))
    engine = [f"% Needs XeLaTeX or LuaLaTeX, and a font that has {others}"] if others else []
    return [r"% Needs \usepackage{booktabs}", *engine]
