"""Whether a model knows the language that a request names, and whether a voice can read the script of its text."""

import re
from collections.abc import Mapping

import pycountry
import regex

from baton.errors import BadRequest
from baton.models.speech import Speaker

# The languages that are written in each script. Any voice can sound out Latin letters.
SCRIPTS = {
    "Arabic": "ar fa ku ps sd ug ur",
    "Armenian": "hy",
    "Bengali": "as bn",
    "Cyrillic": "ba be bg kk ky mk mn ru sr tt uk",
    "Devanagari": "hi mr ne",
    "Ethiopic": "am",
    "Georgian": "ka",
    "Greek": "el",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": "cmn ja ko yue zh",
    "Hangul": "ko",
    "Hebrew": "he",
    "Hiragana": "ja",
    "Kannada": "kn",
    "Katakana": "ja",
    "Malayalam": "ml",
    "Myanmar": "my",
    "Oriya": "or",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
}


def check_language(speaker: Speaker, voice: str | None, asked: str | None) -> str | None:
    """The English name of `asked`, which the voice must speak. For a clip, any of the model's languages will do."""
    spoken = {language for name, language in speaker.languages.items() if voice in (None, name)}
    spoken.update(speaker.any_voice_speaks)
    if not asked or asked.lower() == "auto":
        return None
    if _name_of(asked) in map(_name_of, spoken):
        return _name_of(asked)
    who = f"the voice {voice}" if voice else "this model"
    if not spoken:
        raise BadRequest(f"language: it is not known what {who} speaks, so leave this out", "language")
    fitting = [name for name, language in speaker.languages.items() if _name_of(language) == _name_of(asked)]
    advice = f". These voices do: {', '.join(fitting)}" if fitting else ""
    names = ", ".join(sorted(map(_name_of, spoken)))
    raise BadRequest(f"language: {who} speaks {names}, not {asked}{advice}", "language")


def code_among(known: Mapping[str, str], asked: str | None) -> str | None:
    """The code by which a model that transcribes knows a language. `known` has their names, by their codes."""
    if not asked or asked.strip().lower() == "auto":
        return None
    word, name = re.split(r"[-_ ]", asked.strip().lower())[0], _name_of(asked).lower()
    if word in known:
        return word
    for code, its_name in known.items():
        if name in (its_name, _name_of(code).lower()) or name.startswith(f"{its_name} "):  # as Norwegian Bokmål does
            return code
    raise BadRequest(f"language: this model does not know {asked[:40]!r}. It knows: {', '.join(known)}", "language")


def check_script(speaker: Speaker, voice: str, text: str) -> None:
    """Raises if most of the letters are of a script that the voice lacks. A foreign name in a sentence passes."""
    if speaker.reads_other_scripts or not (language := speaker.languages.get(voice)):
        return
    scripts = ["Common", "Latin", *(script for script, users in SCRIPTS.items() if language in users.split())]
    letters = "".join(regex.findall(r"\p{L}+", text))
    foreign = regex.sub("|".join(rf"\p{{Script={script}}}" for script in scripts), "", letters)
    if 2 * len(foreign) > len(letters):
        raise BadRequest(
            f"input: the voice {voice} speaks {_name_of(language)}, and cannot read most of these letters, "
            f"such as {foreign[0]}. Use a voice of their language",
            "input",
        )


def _name_of(language: str) -> str:
    """A language's English name, from a code such as `en`, `eng` or `en-US`, or from a name."""
    word = re.split(r"[-_ ]", language.strip())[0]
    found = pycountry.languages.get(alpha_2=word) or pycountry.languages.get(alpha_3=word)
    name = re.sub(r"^Modern | \(.*", "", found.name) if found else word
    return name.title()
