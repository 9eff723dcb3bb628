"""Files that are text, but do not belong in a library unless they are named outright.

Most are secrets, which an answer would print. They are known by a name or a structure that programs give them, and
never by a word in them: a note that mentions a password is an ordinary document. Raise `readers.VERSION` with a new
rule, so that it reaches the files that libraries hold already.
"""

import csv
import re

KEY = "private key (name it to ingest it)"
CREDENTIALS = "credential file (name it to ingest it)"
PASSWORDS = "password export (name it to ingest it)"
CONVERSATION = "exported conversation (name it to ingest it)"
LOCK_FILE = "lock file of a package manager"
SECRETS = (KEY, CREDENTIALS, PASSWORDS)
KINDS = (*SECRETS, CONVERSATION, LOCK_FILE)

HEAD_BYTES = 1 << 16

_DATA = r"(json|ya?ml|toml|ini|cfg|conf|properties|xml|csv)"
_NAMES = {
    KEY: r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(ppk|p8|p12|pfx|jks|keystore|keytab)|master\.key",
    CREDENTIALS: (
        rf".*\.env|\.env\..*|(.*[._-])?credentials|(.*[._ -])?(credentials|secrets)([._ -].*)?\.{_DATA}"
        r"|client_secret.*\.json|(auth|tokens?)\.json|.*accesskeys\.csv|rootkey\.csv|.*\.tf(state|vars)(\.backup|\.json)?"
        r"|.*kubeconfig|[._]netrc|\.?htpasswd|\.?pgpass(\.conf)?|\.(npm|pypi)rc|wp-config\.php|rclone\.conf"
        r"|(.*[ _-])?(recovery|backup)[ _-]codes([ _-].*)?\.txt"
    ),
    PASSWORDS: (
        r"([^ _-]+[ _-]){0,2}passwords([ _-]?(export|backup|list))?\.(csv|tsv|json|xml|html?|xlsx?|ods)"
        r"|([^ _-]+[ _-])?passwords\.txt|(bitwarden|lastpass|1password|keepass(xc)?|dashlane)[ _-]?export.*"
        r"|logins\.(csv|json)|.*\.(kdbx?|1pux|1pif)"
    ),
    LOCK_FILE: (
        r"(yarn|cargo|poetry|pipfile|uv|pdm|pixi|gemfile|composer|podfile|pubspec|mix|flake|deno|bun|conan|renv)\.lock"
        r"|.*[.-]lock\.(json|ya?ml|hcl)|npm-shrinkwrap\.json|go\.sum|package\.resolved|.*\.lockfile|pylock.*\.toml"
    ),
}
_NAME_PATTERNS = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _NAMES.items()}
# What copying or backing up adds to a name.
_COPY = re.compile(r"( \(\d+\)|[ -]+copy( \d+)?|[ _-]\d[\d_-]*)(?=\.[^.]+$|$)|\.(bak|old|orig|backup|gz|bz2|xz)$")

_CONTENTS = {
    # The armour, with a body after it. A manual that only shows the first line has none.
    KEY: (
        r"(?s)-{4,5} ?BEGIN [A-Z0-9 ]*(PRIVATE KEY( BLOCK)?|OpenVPN Static key V1) ?-{4,5}.{0,400}?[A-Za-z0-9+/]{32}"
        r"|\APuTTY-User-Key-File-|AGE-SECRET-KEY-1[A-Z0-9]{58}|(?m:^PrivateKey *= *[A-Za-z0-9+/]{43}=)"
    ),
    CREDENTIALS: (
        r"(?s)\A\s*\[[^\n]*\]\s*\n.{0,2000}?aws_secret_access_key *= *[A-Za-z0-9+/]{20}"
        r'|\A\s*\{.{0,4000}?"(client_secret|refresh_token|secret_?[aA]ccess_?[kK]ey)": *"[^"\s]{16}'
        r"|\AapiVersion: v1\s.*client-key-data: *[A-Za-z0-9+/]{32}"
    ),
    PASSWORDS: r'(?s)\A\s*\{\s*"encrypted": *false,.*"login":|\A.{0,200}<KeePassFile>',
    # The line that the chat's /export opens with, or else the way in which it lists an answer's sources.
    CONVERSATION: r"\A<!-- Exported by edge-rag|(?s:\A# [^\n]*\n\n## .*\n\n- \[1\] (/|[A-Z]:\\))",
}
_CONTENT_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _CONTENTS.items()}
_PASSWORD_COLUMN = re.compile(r"(login[ _])?pass(word|wort)|secret access key|mot de passe|contraseña")
_ACCOUNT_COLUMN = re.compile(r"(login[ _])?(user ?name|user|ur[il]|name)|login|web ?site|account|title|access key id")
_VARIABLE = re.compile(r"(?:export )?([A-Z][A-Z0-9_]*)=(\S.*)?")
_SECRET_VARIABLE = re.compile(r"(.*_)?(PASSWORD|PASSWD|PASS|SECRET|TOKEN|(API|SECRET|ACCESS|PRIVATE)_?KEY)")


def by_name(name: str) -> str | None:
    forms = {name.lower(), _COPY.sub("", name.lower())}
    return next((kind for kind, pattern in _NAME_PATTERNS.items() if any(map(pattern.fullmatch, forms))), None)


def by_content(head: bytes) -> str | None:
    """`head` is a file's first `HEAD_BYTES`. All that is looked for is ASCII, so its encoding need not be known."""
    text = head.replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff").replace("\r\n", "\n")
    if kind := next((kind for kind, pattern in _CONTENT_PATTERNS.items() if pattern.search(text)), None):
        return kind
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith(("#", "sep="))]
    return PASSWORDS if lines[1:] and _heads_passwords(lines[0]) else CREDENTIALS if _set_secrets(lines) else None


def _heads_passwords(line: str) -> bool:
    for delimiter in ",;\t":
        columns = [column.strip() for column in next(csv.reader([line.lower()], delimiter=delimiter))]
        if any(map(_PASSWORD_COLUMN.fullmatch, columns)) and any(map(_ACCOUNT_COLUMN.fullmatch, columns)):
            return True
    return False


def _set_secrets(lines: list[str]) -> bool:
    """Whether they are nothing but environment variables, of which one is a secret."""
    variables = list(map(_VARIABLE.fullmatch, lines))
    return all(variables) and any(each and each[2] and _SECRET_VARIABLE.fullmatch(each[1]) for each in variables)
