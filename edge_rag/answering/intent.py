"""What kind of message the user wrote, judged from its English wording alone."""

import re

from edge_rag.answering.words import stems
from edge_rag.index.languages import is_foreign

_PLEASANTRY = (
    r"(?:hi|hello|hey|howdy|greetings|good (?:morning|afternoon|evening|day|night)|(?:good ?)?bye|see you(?: later)?"
    r"|(?:many )?thanks?(?: you)?(?: (?:a lot|so much|very much))?(?: for (?:the|your|that|this)(?: \w+)?)?|thx|cheers"
    r"|ok(?:ay)?|great|cool|nice|perfect|awesome|got it|i see|yes|no|sorry|never mind|help|there|again|everyone|friend"
    r"|(?:that|this|it)(?: s| is| was)? (?:very |really )?(?:all|helps|helped|helpful|great|useful|makes sense)"
    r"|how are you(?: doing)?(?: today)?|how s it going|what s up|nice to meet you|(?:who|what) are you|are you there"
    r"|what(?: s| is) your name|what can you do(?: for me)?|(?:how )?can you help(?: me)?|have a (?:nice|good) day"
    r"|hola|gracias|bonjour|salut|merci|hallo|danke|guten (?:tag|morgen)|ciao|grazie|olá|obrigad[oa]|привет|спасибо"
    r"|你好|谢谢|こんにちは|ありがとう)"
)
_SMALL_TALK = re.compile(rf"(?:(?:{_PLEASANTRY}) )+")
_LONGEST_SMALL_TALK = 120
_EARLIER_TURN = r"(?:very )?(?:last|previous|first|second|earlier) (?:questions?|answers?|reply|response|message) "
_ABOUT_THE_CONVERSATION = re.compile(
    r"\b(?:(?:our|this) (?:conversation|chat)\b|(?:our discussion|the conversation)(?: so far)? $"
    rf"|(?:my|your) {_EARLIER_TURN}(?!in |of |on |from |to )|the {_EARLIER_TURN}(?:(?:i|you) \w+ )?$"
    r"|what (?:did|have|was|were) (?:i|we|you) (?:just |been |first )*(?:ask|say|said|tell|told|talk|discuss)\w* "
    r"(?:(?:me|you|about|so|far|before|earlier|first|last|just|now) )*$"
    r"|(?:i|you|we) just (?:asked|said|told|wrote|discussed)|what do you mean $|are you sure $)"
)
# A request to say the last answer another way holds one of the first words, and no word but those and the second.
_REWORDING = stems(
    "repeat again rephrase reword rewrite shorter shorten briefly concise simpler simply simplify plain translate "
    "summarize summarise summary sum recap bullet tldr english french german spanish italian portuguese dutch polish "
    "russian turkish arabic hindi chinese japanese korean"
)
_REWORDING_FILLER = stems(
    "please make say put give write explain answer reply response more bit little much one two three sentence word "
    "point list term language up now just far all above thanks ok use"
)
_THE_LIBRARY = stems("documents docs files notes library papers text")
_OVERVIEW = stems("summarize summarise summary overview tell give say cover contain topics main key points all please")
_ASKING = stems(
    "please tell explain elaborate expand continue go give say describe more further detail example else anything "
    "much many mean exactly really so also other"
)
_REFERS_BACK = re.compile(
    r"^(?:and|but|so|also|then|what about|how about|what else|anything else|tell me more|go on) "
    r"|\b(?:he|she|it|they|him|her|them|his|hers|its|their|theirs|this|these|those|former|latter|same|else) "
    r"|\b(?:is|was|does|did|do|of|for|about|after|before|with|to|in|at|on|by|from) that |\b(?:that|there|then|one) $"
)


def _plain(message: str) -> str:
    """Its words in lower case, each followed by a space."""
    return "".join(f"{word} " for word in re.findall(r"\w+", message.lower()))


def needs_no_documents(message: str, has_history: bool) -> bool:
    """Whether it is a greeting, or a request about the conversation itself."""
    plain = _plain(message)
    if len(plain) <= _LONGEST_SMALL_TALK and _SMALL_TALK.fullmatch(plain):
        return True
    words = stems(message)
    rewords = has_history and bool(words & _REWORDING) and words <= _REWORDING | _REWORDING_FILLER
    # "Who translated it?" has the same words, but asks for a fact.
    asks_for_a_fact = re.search(r"\b(?:who|when|where|why|which|is|are|was|were|did|does) ", plain)
    if rewords and not asks_for_a_fact:
        return True
    # "You just said three months. Does that apply during probation?" goes on to a question of its own.
    besides = topic(_ABOUT_THE_CONVERSATION.sub("", plain)) - _REWORDING - _REWORDING_FILLER
    return _ABOUT_THE_CONVERSATION.search(plain) is not None and len(besides) <= 1


def is_about_everything(question: str) -> bool:
    """Whether it asks about the documents as a whole. No passage answers that, yet a sample of them helps."""
    words = stems(question)
    return bool(words & _THE_LIBRARY) and words <= _THE_LIBRARY | _OVERVIEW


def topic(question: str) -> set[str]:
    """The stems of its words, less those that any question might have."""
    return stems(question) - _ASKING


def refers_back(question: str) -> bool:
    """Whether it has a pronoun, or is a fragment, so that it may mean little without the turns before it."""
    if is_foreign(question):
        return len(question.encode()) <= 40
    return not topic(question) or _REFERS_BACK.search(_plain(question)) is not None
