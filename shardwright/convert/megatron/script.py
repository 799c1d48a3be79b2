"""The words that a shell script passes to `pretrain_*.py`, found by reading it. Nothing in it is run.

What only running it could tell, such as `$1` or a variable that an `if` sets, stays in its word as `$NAME`. A flag
that a variable holds only under some condition becomes `--flag?NAME`.
"""

import ast
import operator
import re
from collections.abc import Iterator, Mapping

CONDITIONAL = "?"
_PIECE = r"""\$\(\(.*?\)\)+|\$\((?:[^()]|\([^()]*\))*\)|\$\{(?:[^{}]|\{[^{}]*\})*\}|`[^`]*`|\$[\w@*]\w*"""
_QUOTED = rf"""(?:"(?:{_PIECE}|\\.|[^"\\])*"|'[^']*'|\\.)"""
_REDIRECTION = rf"""[\d&]?[<>]+&?[ \t]*(?:{_PIECE}|{_QUOTED}|[^\s;&|()])*"""
_WORD = rf"""(?:{_PIECE}|(?!\\\n){_QUOTED}|[^\s;&|()"'`\\])+"""
_TOKEN = re.compile(rf"\\\n|#[^\n]*|{_REDIRECTION}|[\n;&|()]|{_WORD}", re.DOTALL)
_ASSIGNMENT = re.compile(r"\w+\+?=.*", re.DOTALL)
_PROGRAM = re.compile(r"(.*/)?pretrain(?!_(bert|t5|ict|mamba|hybrid|retro|vi|vlm))\w*\.py")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until", "{"), ("fi", "esac", "done", "}")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


def training_words(script: str, given: Mapping[str, str]) -> list[list[str]]:
    """For each different call of a training program. The variables that are `given` hold, whatever the script sets."""
    variables, depth, calls = {name: _split(value) for name, value in given.items()}, 0, []
    for words, is_conditional in _commands(script):
        depth += (words[0] in _OPENERS) - (words[0] in _CLOSERS)
        while words and words[0] in ("then", "else", "do", "{", "export", "readonly", "local", "declare", "-a"):
            words = words[1:]
        if words and all(map(_ASSIGNMENT.fullmatch, words[: 1 if words[0].endswith("=") else None])):
            for assignment in [words] if words[0].endswith("=") else [[word] for word in words]:
                target, _, first = assignment[0].partition("=")
                name = target.removesuffix("+")
                value = [each for word in [first, *assignment[1:]] if word for each in _expanded(word, variables)]
                before = variables.get(name, [])
                value = before * target.endswith("+") + value
                if name not in given:
                    variables[name] = _either(name, before, value) if depth or is_conditional else value
        elif words and words[0] != "echo":
            words = [each for word in words for each in _expanded(word, variables)]
            calls += [words[at + 1 :] for at, word in enumerate(words) if _PROGRAM.fullmatch(word)]
    calls = [call for call in calls if any(word.startswith(("--", "$")) for word in call)]
    return [list(call) for call in dict.fromkeys(map(tuple, calls))]


def _either(name: str, before: list[str], after: list[str]) -> list[str]:
    """The words of a variable that may or may not have been assigned. What an assignment only extends is certain."""
    kept = before if after[: len(before)] == before else []
    branches = [after[len(before) :]] if kept else [before, after]
    if not any(word.startswith("--") for word in before + after):
        return [f"${name}"]
    if any(words and not words[0].startswith("--") for words in branches if any(words)):
        return [*kept, f"${name}"]
    marked = rf"\1{CONDITIONAL}{name}"
    return kept + [re.sub(r"^(--[\w-]+)(?==|$)", marked, word) for words in branches for word in words]


def _commands(script: str) -> Iterator[tuple[list[str], bool]]:
    """The words of each, with an array's after its `NAME=`, and whether `&&` or `||` comes before it."""
    words: list[str] = []
    in_array = is_conditional = False
    for token in [*_TOKEN.findall(script), "\n"]:
        if token == "(" and words and words[-1].endswith("="):
            in_array = True
        elif token in "\n;&|()":
            in_array = in_array and token != ")"
            if words and not in_array:
                yield words, is_conditional
                words, is_conditional = [], token in "&|"
        elif token != "\\\n" and not re.match(r"#|[\d&]?[<>]", token):
            words.append(token)


def _expanded(word: str, variables: Mapping[str, list[str]]) -> list[str]:
    """A word that holds flags falls into them, since scripts keep whole command lines in strings."""
    if (whole := re.fullmatch(r'"?\$\{?(\w+)(\[[@*]\])?\}?"?', word)) and whole[1] in variables:
        return variables[whole[1]]
    return _split(_substituted(word, variables))


def _split(text: str) -> list[str]:
    return text.split() if re.search(r"(^|\s)--\w|\.py\s|^\s*[\d.]+\s+\S", text) else [text]


def _substituted(text: str, variables: Mapping[str, list[str]]) -> str:
    def value(match: re.Match[str]) -> str:
        piece = match[0]
        if piece[0] in "\"'\\":
            inner = piece[1:] if piece[0] == "\\" else piece[1:-1]
            return _substituted(inner, variables) if piece[0] == '"' else inner.replace("\n", "")
        if piece.startswith("$(("):
            return _calculated(_substituted(piece[3:-2], variables), variables)
        if not (named := re.fullmatch(r"\$\{?([\w@*]+)(?:\[[@*]\])?(?::?[-=](.*?))?\}?", piece, re.DOTALL)):
            return "$(...)"
        if named[1] in variables:
            return " ".join(variables[named[1]])
        return f"${named[1]}" if named[2] is None else _substituted(named[2], variables)

    return re.sub(f"{_PIECE}|{_QUOTED}", value, text, flags=re.DOTALL)


def _calculated(expression: str, variables: Mapping[str, list[str]]) -> str:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
        return int(variables[node.id][0] if isinstance(node, ast.Name) else ast.unparse(node))

    try:
        return str(value(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, LookupError, ValueError, ZeroDivisionError):
        return "$(({}))".format("".join(expression.split()))
