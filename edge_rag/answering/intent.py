"""What a message's wording suggests. It is only a hint: the search and the documents' own shape decide."""

import re
from itertools import pairwise
from typing import Literal

from edge_rag.answering.words import stems, wording
from edge_rag.index.languages import ENGLISH_STOP_WORDS, is_foreign
from edge_rag.index.terms import terms

Operation = Literal[
    "compare", "average", "calculate", "highest", "lowest", "sum", "total", "count", "list", "newest", "order"
]

_PLEASANTRIES = stems(
    "hi hello hey howdy greetings good morning afternoon evening day night bye goodbye see later many thanks lot very "
    "much thx cheers ok okay great cool nice perfect awesome got yes no sorry never mind everyone friend helps helpful "
    "useful makes sense all really doing today going up meet hola gracias bonjour salut merci hallo danke guten tag "
    "morgen ciao grazie olá obrigado obrigada привет спасибо 你好 谢谢 こんにちは ありがとう"
)
# The words of a request about the conversation, or for more of the same. They name no subject.
_TALK = stems(
    "please thanks ok tell explain elaborate expand continue go give say said describe ask told talk discuss wrote "
    "write make put use mean sure more further detail example else anything much many exactly really also other just "
    "now far all above again repeat rephrase reword rewrite shorter shorten briefly concise simpler simply simplify "
    "plain translate summarize summarise summary sum recap overview tldr bullet point list word sentence term bit "
    "little one two three up last previous first second earlier question answer reply response message conversation "
    "chat discussion language english french german spanish italian portuguese dutch polish russian turkish arabic "
    "hindi chinese japanese korean between"
)
_THE_LIBRARY = stems("documents docs files notes library papers text cover contain topics main key")
_REFERS_BACK = re.compile(
    r"^(?:and|but|so|also|then|what about|how about|what else|anything else|tell me more|go on) "
    r"|\b(?:he|she|it|they|him|her|them|his|hers|its|their|theirs|this|these|those|former|latter|same|else) "
    r"|\b(?:is|was|does|did|do|of|for|about|after|before|with|to|in|at|on|by|from) that |\b(?:that|there|then|one) $"
)
# In English, German, French, Spanish and Chinese.
_CUES: dict[Operation, str] = {
    "compare": r"compare|comparison|what (?:has )?changed|differs?|differences|versus|vergleich\w*|比较",
    "average": r"average|durchschnitt\w*|moyenne|promedio|平均",
    "calculate": r"difference|change|ratio|percentage|proportion|(?:in|de)crease|grow|growth"
    r"|how (?:much|many) (?:\w+ )?(?:more|less|fewer|(?:high|low|long|larg|small)er)|differenz|diferencia",
    "highest": r"(?<!at )most(?! recent)|(?:high|larg|bigg|great|long|dear)(?:est|er)|maximum|höchste\w*|meisten"
    r"|le plus|más (?:alt|car)[oa]|最[高多大]",
    "lowest": r"(?<!at )least|(?:low|small|few|short|cheap)(?:est|er)|minimum|niedrigste\w*|wenigsten|le moins"
    r"|más (?:baj|barat)[oa]|最[低少小]",
    "sum": r"in total|altogether|in all|combined|overall|sum|add up|so far|total of (?:all|my|our)|insgesamt|summe"
    r"|au total|en tout|en total|总共|一共",
    "total": r"total",
    "count": r"how many|number of|how often|count|wie viele|combien de|cuánt[oa]s|多少个",
    "list": r"list(?! of)|(?:all|each|every one) (?:of|the|my|our)|alle|tous les|toutes les|tod[oa]s l[oa]s|所有",
    "newest": r"latest|last(?! year| month| week| quarter| \w+ months)"
    r"|newest|recent|current(?:ly)?|(?:letzt|neuest|aktuell)\w+|derni[eè]re?|últim[oa]|最新",
    "order": r"first|next|previous|prior to|preced\w+|following|before|after|above|below|top|earliest"
    r"|only|same|besides|other than",
}
_CUE = re.compile("|".join(rf"(?P<{name}>(?<![a-zà-ÿ])(?:{cues})(?![a-zà-ÿ]))" for name, cues in _CUES.items()))
_YES_OR_NO = re.compile(
    r"(?:^|[:.] )(?:am|is|are|was|were|do|does|did|has|have|had|will|may|must|should|can)\b(?! you\b)(?!.* or )", re.I
)
_AMOUNT = ("how much", "how many", "wie viel", "combien", "cuánt", "多少")
_VERSION = re.compile(r"(?<![a-z])(?:v\d+|version|rev(?:ised)?|draft|final|old|new|copy|updated|backup)(?![a-z])")


def is_pleasantry(message: str) -> bool:
    """A greeting, thanks, or a word to the model itself, with nothing else."""
    words, spoken = stems(message), set(terms(message))
    if spoken & {"you", "your"} and words <= _PLEASANTRIES | {"nam"}:
        return True
    return bool(words) and words <= _PLEASANTRIES and not _asks_for_a_fact(spoken) and "?" not in message


def may_be_talk(message: str) -> bool:
    """Whether it may be about the conversation itself, as "Shorter, please" is. "Tell me more" wants the documents."""
    words, spoken = stems(message), set(terms(message))
    wants_more = spoken & {"more", "else", "example", "continue", "go", "elaborate", "expand", "explain"}
    return bool(words) and words <= _TALK and not wants_more and not _asks_for_a_fact(spoken)


def _asks_for_a_fact(spoken: set[str]) -> bool:
    """ "Who translated it?" and "What are the French terms?" do, and "What was my first question?" does not."""
    asks = spoken & {"who", "when", "where", "why", "which", "what", "how"}
    return bool(asks) and not spoken & {"i", "my", "we", "our", "you", "your"}


def is_about_everything(question: str) -> bool:
    """Whether it asks about the documents as a whole. No passage answers that, yet a sample of them helps."""
    words = stems(question) - _TALK
    return bool(words - {"key", "main", "cover"}) and words <= _THE_LIBRARY


def topic(question: str) -> set[str]:
    """The stems of its words, less those that any question might have."""
    return stems(without_cues(question)) - _TALK


def refers_back(question: str) -> bool:
    """Whether it has a pronoun, or is a fragment, so that it may mean little without the turns before it."""
    if is_foreign(question):
        return len(question.encode()) <= 40
    return not topic(question) or _REFERS_BACK.search("".join(f"{term} " for term in terms(question))) is not None


def continues(question: str) -> bool:
    return question.lower().startswith(("and ", "what about ", "how about ", "und ", "et ", "y ", "¿y "))


def is_yes_or_no(question: str) -> bool:
    """Something may lead into it, as in "About the lease: can it be renewed?" """
    return _YES_OR_NO.search(question) is not None


def operations(question: str) -> dict[Operation, str]:
    """What it may want done with what is found, likeliest first, each with the words that suggest it."""
    cues = {match.lastgroup: match[0] for match in _CUE.finditer(question.lower())}
    return {operation: cues[operation] for operation in _CUES if operation in cues}


def without_cues(question: str) -> str:
    return _CUE.sub("", question.lower())


def needs_arithmetic(question: str, passages: str) -> bool:
    """ "What was the change?" does. "Why did it change?" does not, nor an "average rate" that the passages name so."""
    spoken, written = _content(question), set(pairwise(_content(passages)))
    stated = {word for pair in pairwise(spoken) if pair in written for word in pair}
    cues = {match.lastgroup for match in _CUE.finditer(question.lower()) if not stems(match[0]) & stated}
    words = set(terms(question))
    asks_how = "how" in words and not asks_for_an_amount(question)
    wants_words = asks_how or words & {"which", "who", "why", "when", "where", "reason", "reasons", "caused", "led"}
    return bool(cues & {"calculate", "average", "sum" * ("count" not in cues)}) and not (
        wants_words or is_yes_or_no(question)
    )


def _content(text: str) -> list[str]:
    return [word for word in wording(text) if word not in ENGLISH_STOP_WORDS]


def asks_for_an_amount(question: str) -> bool:
    return any(words in question.lower() for words in _AMOUNT)


def marks_a_version(name: str) -> bool:
    return _VERSION.search(name.lower().rpartition("/")[2]) is not None
